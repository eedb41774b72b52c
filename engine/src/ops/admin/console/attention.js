/** What is wrong, worst first, and what to do. The panels keep their height, so that no button below them moves. */

/** @import { Status, Subscription } from "./api.js" */
/** @import { Child } from "./dom.js" */
import { h } from "./dom.js";
import { isStale } from "./service.js";
import { clock } from "./words.js";

const WORST_FIRST = ["stalled", "degraded", "paused", "stopping", "running", "idle"];
/** How long a call runs before its message is named. */
const LONG_CALL_SECONDS = 10;

/**
 * @param {Subscription} subscription
 * @returns {[string, string?][]} What is so, and what to do.
 */
function findings({ causes, advice, paused, news, oldest_call_seconds, oldest_call_message }) {
  const seconds = Math.round(oldest_call_seconds ?? 0);
  /** @type {[string | false | null, string?][]} */
  const all = [
    ...causes.map((cause, place) => /** @type {[string, string?]} */ ([cause, advice[place]])),
    [paused && "no calls start", advice.at(-1)],
    [seconds >= LONG_CALL_SECONDS && `a call has run for ${seconds} s on ${oldest_call_message}`],
    [news],
  ];
  return all.flatMap(([text, advice]) => (text ? [[text, advice]] : []));
}

/** @param {Status} status */
export function attention({ subscriptions }) {
  const rank = (/** @type {Subscription} */ { status }) => WORST_FIRST.indexOf(status);
  /** @type {Map<string, {status: string, names: string[], advice?: string}>} An outage is told once for all. */
  const items = new Map();
  for (const subscription of [...subscriptions].sort((a, b) => rank(a) - rank(b))) {
    for (const [text, advice] of findings(subscription)) {
      const item = items.get(text) ?? { status: subscription.status, names: [], advice };
      item.names.push(subscription.name);
      items.set(text, item);
    }
  }
  const rows = [...items].map(([text, { status, names, advice }]) =>
    h(
      "li",
      {},
      h(`span.badge.${status}`, {}, status),
      h("b", {}, ` ${names.join(", ")}: `),
      text,
      advice && h("div.dim", {}, `To do: ${advice}`),
    ),
  );
  const title = rows.length
    ? `Needs attention (${rows.length}${rows.length > 1 ? "; the list scrolls" : ""})`
    : "Needs attention";
  return panel("attention", title, rows, isStale() ? "Not known." : "Nothing.");
}

/** @param {Status} status */
export function crashes({ crashes }) {
  const rows = crashes.map(({ time, subscription, cause, message }) =>
    h(
      "li",
      {},
      h("span.dim", {}, clock(time)),
      h("b", {}, ` ${subscription}: `),
      cause,
      message && h("span.dim", {}, ` (${message})`),
    ),
  );
  return panel("crashes", "Recent crashes", rows, "None.");
}

/**
 * @param {string} id
 * @param {string} title
 * @param {Child[]} rows
 * @param {string} none
 */
function panel(id, title, rows, none) {
  const list = h("ul", { tabindex: 0, "aria-label": title }, ...rows, !rows.length && h("li.dim", {}, none));
  return h("section.panel.brief", { id }, h("h2", {}, title), list);
}
