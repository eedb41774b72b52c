/** Scenarios on dead letters. */

import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import {
  button,
  changes,
  dialog,
  fitsAPhone,
  focusIsOn,
  given,
  group,
  onHost,
  page,
  press,
  see,
  signIn,
} from "./browser.js";

const panel = page.locator("#letters");
/** @param {string} name */
const criterion = (name) => panel.getByLabel(name, { exact: true });
const ids = () => button(/^Open/, dialog).evaluateAll((all) => all.map((it) => it.ariaLabel?.slice(5)));

/**
 * @param {string} text
 * @param {number} count
 */
const counted = (text, count) => see(new RegExp(`^${count}$`), group(text));

async function select() {
  await criterion("Until").fill("yesterday");
  await press("Count");
  await see('"yesterday" is no time', panel);
  await criterion("Until").fill("1h");
  await press("Count");
  await see("None in all subscriptions · until 1h", panel);
  await criterion("Until").fill("");
  await criterion("Since").fill("1h");
  await criterion("Cause").selectOption("undecodable");
  await press("Count");
  await counted("Total", 2);
  await criterion("Since").fill("");
  await criterion("Cause").selectOption("");
  await press("Count");
}

async function browse() {
  await press(/^View/, group("broken"));
  await see("1 to 10 of 64", dialog);
  const newest = await ids();
  await press("Older");
  await see("11 to 20 of 64", dialog);
  await focusIsOn(button("Older"));
  assert.equal(new Set([...newest, ...(await ids())]).size, 20);
  await press("Newer");
  await see("1 to 10 of 64", dialog);
  assert.deepEqual(await ids(), newest);
  await fitsAPhone();

  await press(`Open ${newest[0]}`);
  await see('"id":63', dialog.locator("pre"));
  await fitsAPhone();
  await page.keyboard.press("Space");
  await focusIsOn(button(`Open ${newest[0]}`));

  const [download] = await Promise.all([page.waitForEvent("download"), press("Export")]);
  const lines = (await readFile(await download.path(), "utf8")).trim().split("\n");
  assert.equal(new Set(lines.map((line) => JSON.parse(line).payload)).size, 64);
  await press("Close", dialog);
}

async function replay() {
  await button(/^Replay/, group("broken")).dblclick({ delay: 100 });
  await see("Replay 64 letters?", dialog);
  await see("jobs · rejected · “broken”", dialog);
  await focusIsOn(button("Cancel"));
  assert.deepEqual(changes, []);

  await press("Dry run");
  await see("64 of 64: 64 can be decoded, 0 cannot; none was replayed", dialog);
  await dialog.getByLabel("Stop after failures").fill("0");
  await press("Replay 64 letters");
  await see("“0” is no whole number", dialog);
  await dialog.getByLabel("Stop after failures").fill("1");
  await press("Replay 64 letters");
  await see("1 of 64: 0 replayed, 1 failed again", dialog);
  await press("Go on behind the failures…", dialog);
  await see("Replay 63 letters?", dialog);
  await press("Cancel");

  // The four oldest still fail.
  await press(/^Replay/, group("broken"));
  await button("Replay 64 letters").dblclick({ delay: 100 });
  await see("64 of 64: 60 replayed, 4 failed again", dialog);
  assert.deepEqual(changes.splice(0), ["dead/replay", "dead/replay", "dead/replay"]);
  await fitsAPhone();
  await press("Close", dialog);
  await counted("broken", 4);
}

async function purge() {
  await press(/^Purge/, group("undecodable"));
  await see("Delete 2 letters for good?", dialog);
  await focusIsOn(button("Cancel"));
  await onHost("add an undecodable letter");
  await press("Delete 2 letters");
  await see("Deleted 2 letters", dialog);
  await page.keyboard.press("Enter");
  await press("Close", dialog);
  await counted("undecodable", 1);

  await press(/^Purge/, group("undecodable"));
  await press("Delete 1 letter");
  await group("undecodable").waitFor({ state: "detached" });
  await press("Close", dialog);
  await focusIsOn(panel);
  assert.deepEqual(changes, ["dead/purge", "dead/purge"]);
}

/** Takes the token. There are 64 rejected letters, and 2 undecodable ones whose errors differ in a number. */
export async function nested() {
  await signIn("wrong");
  await see("that token is wrong");
  await signIn(given[0] ?? "");
  await counted("broken", 64);
  await counted("undecodable", 2);
  await fitsAPhone();
  await select();
  await browse();
  await replay();
  await purge();

  await press("Sign out");
  await page.getByLabel("Admin token").waitFor();
  assert.equal(await page.evaluate(() => sessionStorage.length), 0);
  assert.equal(await page.getByText("jobs").count(), 0);
}

/** `billing` has 3 letters and hangs on the second, and `audit` has none. */
export async function pulsar() {
  await press(/^View/, group("no such customer"));
  await see("1 to 3 of 3", dialog);
  await press("Close", dialog);
  await press(/^Replay/, group("no such customer"));
  await press("Replay 3 letters");
  await see("1 of 3: 1 replayed", dialog);
  await page.reload();
  await see("1 of 3: 1 replayed", panel);
  await see("billing: another replay", panel);
  await onHost("restart");
  await counted("no such customer", 2);
  await press(/^Purge/, group("no such customer"));
  await press("Delete 2 letters");
  await see("None in all subscriptions", panel);
}
