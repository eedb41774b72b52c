/** Scenarios in which the service, the network or the broker fails. `billing` has 3 letters, and hangs on the second. */

import assert from "node:assert/strict";
import { button, card, dialog, given, group, onHost, page, press, see, signIn } from "./browser.js";

const panel = page.locator("#letters");
/** @param {string} word */
const overallIs = (word) => see(new RegExp(`^${word}$`), page.locator("#overall"));

/** Takes the token, and the address of another replica. */
export async function replicas() {
  const [token = "", other = ""] = given;
  await signIn(token);
  await overallIs("healthy");

  // The click comes before the page can know that the service is frozen.
  await page.route("**/pause", (route) => onHost("freeze").then(() => route.continue()), { times: 1 });
  await press("Pause billing");
  await overallIs("unknown");
  await see(/Out of date, from \d+ s ago/);
  await see("Pausing billing: no answer", card("billing"));
  assert(await button("Pause audit").isDisabled());
  await onHost("thaw");
  await overallIs("healthy");

  // As a load balancer would.
  const elsewhere = { url: new URL("subscriptions/billing/pause", other).href };
  await page.route("**/pause", async (route) => route.fulfill({ response: await route.fetch(elsewhere) }), {
    times: 1,
  });
  await press("Pause billing");
  await see("reached another replica", card("billing"));
  await onHost("assert that no replica is paused");

  await press("Pause billing");
  await overallIs("1 paused");
  await onHost("send 30");
  await see(/\d+ at the broker/, card("billing"));
  await card("billing")
    .locator("figure", { hasText: /Backlog[1-9]/ })
    .waitFor();
}

export async function outages() {
  await press(/^Replay/, group("no such customer"));
  await press("Replay 3 letters");
  await see("1 of 3: 1 replayed", dialog);
  await page.reload();
  await see("1 of 3: 1 replayed", panel);
  await see(/^2$/, group("no such customer"));

  await onHost("cut the network");
  await see("whether it still runs is not known", panel);
  assert.equal(await button("Stop").count(), 0);
  await onHost("mend the network");
  await button("Stop").waitFor();

  await onHost("restart");
  await see("That was the last seen of it", panel);
  await see("Another process answered before");
  assert.equal(await button("Stop").count(), 0);

  await onHost("stop the broker");
  await overallIs("unready");
  await page.reload();
  await see("To do: check the broker", page.locator("#attention"));
  await panel.locator("li.bad").first().waitFor();
  await onHost("start the broker");
  await see(/^2$/, group("no such customer"));
  assert.equal(await panel.locator(".bad:not(:empty)").count(), 0);

  await onHost("stop the broker");
  await onHost("restart");
  await page.reload();
  await see(/No status yet: .*127\.0\.0\.1/);
  await onHost("start the broker");
  await overallIs("healthy");

  await press(/^Replay/, group("no such customer"));
  await dialog.getByLabel("Letters a second").fill("1");
  await press("Replay 2 letters");
  await see("2 of 2: 2 replayed", dialog);
}
