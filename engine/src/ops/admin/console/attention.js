/** What is wrong, worst first, and what to do. The panels keep their height, so that no button below them moves. */

/** @import { Status, Subscription } from "./api.js" */
/** @import { Child } from "./dom.js" */
import { h } from "./dom.js";
import { isStale } from "./service.js";
import { clock, nameOf } from "./words.js";

const WORST_FIRST = ["stalled", "unready", "silent", "degraded", "paused", "stopping", "running", "idle", "healthy"];
const PAUSED = "no calls start";
/** How long a call runs before its message is named. */
const LONG_CALL_SECONDS = 10;

/**
 * @param {Subscription} subscription
 * @returns {[string, string?][]} What is so, and what to do.
 */
function findings({ causes, advice, paused, news, catch_up_seconds, oldest_call_seconds, oldest_call_message }) {
  const seconds = Math.round(oldest_call_seconds ?? 0);
  /** @type {[string | false | null, string?][]} */
  const all = [
    ...causes.map((cause, place) => /** @type {[string, string?]} */ ([cause, advice[place]])),
    [paused && PAUSED, advice.at(-1)],
    [seconds >= LONG_CALL_SECONDS && `a call has run for ${seconds} s on ${oldest_call_message}`],
    [catch_up_seconds !== null && news],
  ];
  return all.flatMap(([text, advice]) => (text ? [[text, advice]] : []));
}

/** @typedef {{status: string, name: string, text: string, advice?: string}} Finding */

/**
 * @param {Status} status
 * @returns {Finding[]} What is wrong beyond the replica that serves the page.
 */
function fleetFindings({ fleet, replica }) {
  if (!fleet) return [];
  const own = fleet.error ? [{ status: "degraded", name: "The fleet", text: fleet.error }] : [];
  if (fleet.stale) return own;
  const peers = fleet.replicas.flatMap((it) => {
    const [status, name] = [it.status, nameOf(it)];
    if (it.lacks_overrides) return [{ status, name, text: "does not have the latest overrides yet" }];
    const advice = "see whether it is killed, frozen or cut off; it follows the overrides only once it is back";
    return it.trouble && status === "silent" ? [{ status, name, text: "does not answer", advice }] : [];
  });
  const where = (/** @type {string[]} */ ids) => {
    const named = fleet.replicas.filter(({ id }) => ids.includes(id));
    return named.length > 2 ? `${named.length} replicas` : named.map(nameOf).join(" and ");
  };
  const troubles = fleet.subscriptions.flatMap(({ name, status, causes, replicas }) => {
    // This replica's own causes are told in full.
    const others = causes.map((it) => ({ ...it, replicas: it.replicas.filter((id) => id !== replica.id) }));
    const paused = replicas.filter((it) => it.paused).map((it) => it.id);
    return [...others, { cause: PAUSED, advice: "it is paused; resume it to go on", replicas: paused }]
      .filter((it) => it.replicas.length)
      .map((it) => ({ status, name: `${name} on ${where(it.replicas)}`, text: it.cause, advice: it.advice }));
  });
  const tasks = fleet.replicas.flatMap((it) =>
    (it.id === replica.id ? [] : it.troubled_tasks).map((task) => ({
      status: it.status,
      name: `${task} on ${nameOf(it)}`,
      text: "this task is in trouble",
      advice: "read that replica's log",
    })),
  );
  return [...own, ...peers, ...troubles, ...tasks];
}

/** @param {Status} status */
export function attention(status) {
  const fleetTellsOfPauses = status.fleet?.stale === false;
  const own = status.subscriptions.flatMap((it) =>
    findings({ ...it, paused: it.paused && !fleetTellsOfPauses }).map(([text, advice]) => ({
      status: it.status,
      name: it.name,
      text,
      advice,
    })),
  );
  const tasks = status.tasks.flatMap(({ name, ready, causes }) =>
    causes.map((text) => ({ status: ready ? "degraded" : "unready", name, text })),
  );
  const rank = (/** @type {Finding} */ { status }) => WORST_FIRST.indexOf(status);
  /** @type {Map<string, {status: string, names: string[], advice?: string}>} An outage is told once for all. */
  const items = new Map();
  const all = [...own, ...tasks, ...fleetFindings(status)];
  for (const { name, text, ...rest } of all.sort((a, b) => rank(a) - rank(b))) {
    const item = items.get(text) ?? { ...rest, names: [] };
    item.names.push(name);
    items.set(text, item);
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
export function panel(id, title, rows, none) {
  const list = h("ul", { tabindex: 0, "aria-label": title }, ...rows, !rows.length && h("li.dim", {}, none));
  return h("section.panel.brief", { id }, h("h2", {}, title), list);
}
