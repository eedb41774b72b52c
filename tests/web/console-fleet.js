/** Scenarios with `Engine::fleet`. */

import assert from "node:assert/strict";
import {
  button,
  card,
  changes,
  dialog,
  fitsAPhone,
  focusIsOn,
  given,
  onHost,
  page,
  press,
  see,
  signIn,
} from "./browser.js";

const [replicas, attention] = [page.locator("#replicas"), page.locator("#attention")];
/** @param {string} host */
const replica = (host) => replicas.locator("li", { hasText: host });
/** @param {string} word */
const overallIs = (word) => see(new RegExp(`^${word}$`), page.locator("#overall"));

/** Takes the token. The page's replica has `billing`, and web-1 and web-2 also have `audit`. */
export async function fleet() {
  const billing = card("billing");
  await signIn(given[0] ?? "");
  await see("Replicas (3 answering)");
  await see("version <b>2</b>", replica("web-1"));
  await see("Not in this replica", card("audit"));
  await see("In 3 replicas", billing);

  await button("Pause billing in all replicas").dblclick();
  await see(/Paused billing in all replicas \(/, billing);
  assert.deepEqual(changes, ["billing/pause"]);
  await focusIsOn(button("Pause billing in all replicas"));
  await see(/Overridden: paused since \d/, billing);
  await press("Tune billing in all replicas");
  await dialog.getByLabel("Workers").fill("0");
  await press("Apply");
  await see("lets nothing run", dialog);
  await dialog.getByLabel("Workers").fill("4");
  await press("Apply");
  await see("0 of 12 workers busy", billing);

  await onHost("send 30");
  await onHost("replace web-2");
  await replica("web-3").waitFor();
  await replica("web-2").waitFor({ state: "detached" });
  await see("3 of 3 paused", billing);
  await see("0 of 12 workers busy · 0 acked", billing);
  await fitsAPhone();

  await onHost("freeze");
  await see(/last heard \d+ s ago/, replica("web-1"));
  await see("does not answer", attention);
  await overallIs("degraded");
  await press("Resume billing in all replicas");
  await see("stored, but not confirmed by 1 replica", billing);
  await onHost("thaw");
  await overallIs("healthy");

  await onHost("cut the network");
  await see(/Replicas \(out of date, from \d+ s ago/);
  await see("unknown", replica("web-3"));
  assert(await button("Pause billing in all replicas").isDisabled());
  await onHost("mend the network");
  await see("Replicas (3 answering)");

  await press("Lift overrides of billing");
  await fitsAPhone();
  await press("Lift workers");
  await see("Lifted: workers 4", dialog);
  await press("Close");
  await see("0 of 3 workers busy · 30 acked", billing);
  assert(await button("Lift overrides of billing").isDisabled());
}

/** web-1 owns the one partition of `tally`, which has the entity 7. */
export async function entities() {
  await see("Standing by", card("tally"));
  await see("tally: partition 0", replica("web-1"));
  await see("tally: standing by", replica("web-2"));
  await see("Nothing.", attention);
  assert.equal(await button("Look up an entity of billing").count(), 0);

  await press("Look up an entity of tally");
  await page.keyboard.type("7");
  await page.keyboard.press("Enter");
  await see('"cents": 9007199254740993', dialog);
  await see("Reminder dormant", dialog);
  await fitsAPhone();
  await dialog.getByLabel("Key").fill("<b>7&</b>");
  await press("Look up");
  await see('there is no entity with the key "<b>7&</b>"', dialog);
  assert.equal(await dialog.locator("pre").count(), 0);
  await press("Close");

  await press("Partitions of tally");
  await see(/^web-1/, dialog);
  await fitsAPhone();
  await onHost("stop web-1");
  await see(/^web-2.*serves this page/, dialog);
  await press("Close");
  await see("1 of 1 partitions here", card("tally"));
}
