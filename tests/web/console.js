/** Runs one scenario on the console. Arguments: its name, the console's address, and what that scenario takes. */

import assert from "node:assert/strict";
import { browser, complaints, page, scenario, url } from "./browser.js";
import * as example from "./console-example.js";
import * as fleet from "./console-fleet.js";
import * as letters from "./console-letters.js";
import * as outages from "./console-outages.js";

/** @type {Record<string, () => Promise<void>>} */
const scenarios = { ...example, ...fleet, ...letters, ...outages };

try {
  await page.goto(url);
  await (scenarios[scenario] ?? assert.fail(`there is no scenario ${scenario}`))();
  assert.deepEqual(complaints, []);
} catch (error) {
  console.error(complaints, await page.locator("body").innerText());
  throw error;
} finally {
  await browser.close();
  process.stdin.destroy();
}
