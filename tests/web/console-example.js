/** Scenarios on `examples/console.rs`. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import {
  browser,
  button,
  card,
  changes,
  dialog,
  fitsAPhone,
  focusIsOn,
  given,
  group,
  page,
  press,
  see,
  url,
} from "./browser.js";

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
  await intruder.close();
  assert(!hasRead);
  assert(!(await (await fetch(new URL("status", url))).text()).includes('"paused":true'));
}

async function pauseTwice() {
  const ship = card("ship");
  const before = await button("Pause ship").boundingBox();
  await button("Pause ship").dblclick({ delay: 100 });
  await see("Paused ship", ship);
  await page.keyboard.press("Enter");
  await see("To do: it is paused", page.locator("#attention"));
  await ship.locator("figure", { hasText: "Acked0/s" }).waitFor();
  await focusIsOn(button("Pause ship"));
  assert.deepEqual(await button("Pause ship").boundingBox(), before);
  assert.deepEqual(changes.splice(0), ["ship/pause"]);
}

async function tune() {
  await press("Tune ship");
  await dialog.getByLabel("Workers").fill("1");
  await page.keyboard.press("Escape");
  await focusIsOn(button("Tune ship"));
  await page.locator("h1").click();
  assert.deepEqual(changes, []);

  await press("Tune ship");
  await focusIsOn(dialog.getByLabel("Workers"));
  const byAnother = { method: "POST", headers: { "content-type": "application/json" }, body: '{"workers": 9}' };
  await fetch(new URL("subscriptions/ship/tune", url), byAnother);
  await see("Now 9.", dialog);
  assert.equal(await dialog.getByLabel("Workers").inputValue(), "9");
  await dialog.getByLabel("Mailbox").fill("40");
  await dialog.getByLabel("Rate limit").fill("fast");
  await press("Apply");
  await see('"fast" is no rate', dialog);
  await fitsAPhone();
  await dialog.getByLabel("Rate limit").fill("20/s");
  await page.keyboard.press("Enter");
  await see("Tuned ship: mailbox 40, rate 20/s", card("ship"));
  await see("of 9 workers busy · rate limit 20/s", card("ship"));
  await see("mailbox of 40", card("ship"));
  await focusIsOn(button("Tune ship"));
}

export async function example() {
  await see("the label printer jammed", page.locator("#crashes"));
  await card("ship")
    .locator("figure", { hasText: /Acked[1-9].*\/s/ })
    .waitFor();
  await intrude();
  await pauseTwice();
  await tune();
  await press("Resume ship");
  await see("Resumed ship", card("ship"));

  await card("ship")
    .locator("figure", { hasText: /Backlog[1-9]/ })
    .waitFor();
  const scales = await page.$$eval(".card figure:first-child .scale", (all) => all.map((it) => it.textContent));
  assert.deepEqual([scales.length, new Set(scales).size], [3, 1]);

  const markup = "<img src=x onerror=alert(1)>";
  await press(/^View/, group(markup));
  await button(/^Open/, dialog).first().click();
  await see(markup, dialog.locator("pre"));
  await press("Replay…", dialog);
  await press("Replay 1 letter", dialog);
  await see(markup, dialog.locator(".replay"));
  assert.equal(await page.locator("img").count(), 0);
  await fitsAPhone();
}

/** Makes the picture in the docs. */
export async function screenshot() {
  await page.waitForTimeout(20_000);
  await press("Tune ship");
  await dialog.getByLabel("Mailbox").fill("50");
  await dialog.getByLabel("Rate limit").fill("40/s");
  await press("Apply");
  await page.waitForTimeout(42_000);
  await page.locator("h1").click();
  await page.screenshot({ path: given[0], fullPage: true });
}
