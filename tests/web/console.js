/**
 * Drives the console in headless Chromium. Arguments: a scenario, the address, and what that scenario takes.
 * CHROMIUM names the browser, if it is not `chromium` on the PATH.
 */

import assert from "node:assert/strict";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { createServer } from "node:http";
import { delimiter, join } from "node:path";
import { chromium } from "playwright-core";

const [scenario = "", url = "", argument = ""] = process.argv.slice(2);
const onPath = (process.env.PATH ?? "").split(delimiter).map((folder) => join(folder, "chromium"));
const executablePath = process.env.CHROMIUM ?? onPath.find(existsSync);
assert(executablePath, "these tests need `chromium` on the PATH, or its path in CHROMIUM");
const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
const page = await browser.newPage({ viewport: { width: 1240, height: 700 } });
page.setDefaultTimeout(80_000);

/** @type {string[]} */
const complaints = [];
page.on("pageerror", (error) => complaints.push(error.message));
page.on("dialog", (dialog) => complaints.push(`a script ran: ${dialog.message()}`));
page.on("request", (request) => {
  if (new URL(request.url()).origin !== new URL(url).origin) complaints.push(`it fetched ${request.url()}`);
});

/**
 * @param {string} name
 * @param {import("playwright-core").Locator} within
 */
const press = (name, within = page.locator("body")) => within.getByRole("button", { name, exact: true }).click();
/** @param {string} text */
const group = (text) => page.locator("#groups tr", { hasText: text }).first();

/** Tries to read and to steer from a page of another origin. */
async function intrude() {
  const server = createServer((_, response) => response.end("elsewhere")).listen(0, "127.0.0.1");
  await once(server, "listening");
  const intruder = await browser.newPage();
  await intruder.goto(`http://127.0.0.1:${/** @type {import("node:net").AddressInfo} */ (server.address()).port}`);
  const hasRead = await intruder.evaluate(async (origin) => {
    await fetch(`${origin}/subscriptions/charge/pause`, { method: "POST", mode: "no-cors" }).catch(() => {});
    return fetch(`${origin}/status`).then(
      () => true,
      () => false,
    );
  }, new URL(url).origin);
  server.close();
  assert(!hasRead);
  assert(!(await (await fetch(new URL("status", url))).text()).includes('"paused":true'));
}

/** @type {Record<string, () => Promise<void>>} */
const scenarios = {
  async example() {
    const ship = page.locator(".card", { hasText: "ship" });
    await page.locator("#crashes").getByText("the label printer jammed").first().waitFor();
    await ship.locator("figure", { hasText: /Acked[1-9].*\/s/ }).waitFor();
    await intrude();

    await press("Pause", ship);
    await ship.locator(".badge.paused").waitFor();
    await ship.locator("figure", { hasText: "Acked0/s" }).waitFor();
    await ship.getByLabel("Workers").fill("9");
    await page.keyboard.press("Enter");
    await ship.getByText("0 of 9 workers busy").waitFor();
    await press("Resume", ship);
    await ship.locator(".badge.running").waitFor();

    const markup = "<img src=x onerror=alert(1)>";
    await press("Refresh");
    await press("View", group("undecodable"));
    await press("Open", page.locator("#letters tr", { hasText: markup }).first());
    await page.locator("#payload", { hasText: markup }).waitFor();
    await press("Replay", page.locator("dialog"));
    await page.locator("#failures", { hasText: markup }).waitFor();
    assert.equal(await page.locator("img").count(), 0);
  },

  async nested() {
    await page.getByLabel("Admin token").fill("wrong");
    await press("Open");
    await page.getByText("That token is wrong.").waitFor();
    await page.getByLabel("Admin token").fill(argument);
    await press("Open");
    await press("Replay", group("rejectedjobs3"));
    await page.getByText("Last replay: 2 replayed, 1 failed again.").waitFor();
    await group("rejectedjobs1").waitFor();
  },

  /** Makes the picture in the docs, from the example. */
  async screenshot() {
    await page.waitForTimeout(62_000);
    await press("Refresh");
    await page.waitForTimeout(500);
    await press("View", group("undecodable"));
    await page.locator("#letters tr").first().waitFor();
    await page.mouse.move(0, 0);
    await page.screenshot({ path: argument, fullPage: true });
  },
};

try {
  await page.goto(url);
  await (scenarios[scenario] ?? assert.fail(`there is no scenario ${scenario}`))();
  assert.deepEqual(complaints, []);
} finally {
  await browser.close();
}
