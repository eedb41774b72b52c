/** A card for each subscription, with its plots and controls. The cards never change places. */

/** @import { Status, Subscription } from "./api.js" */
/** @import { View } from "./dom.js" */
import { Action, button } from "./controls.js";
import { h } from "./dom.js";
import { inAllReplicas } from "./fleet.js";
import { partitionLine } from "./partitions.js";
import { plotter } from "./plots.js";
import { isStale, service, steer } from "./service.js";
import { tune } from "./tune.js";
import { number, rate, tally } from "./words.js";

/** @type {Map<string, Action>} */
const actions = new Map();

/** @param {string} name */
const pathOf = (name) => `subscriptions/${encodeURIComponent(name)}`;

/** @param {string} name */
const here = (name) => (service.status?.fleet ? `${name} in this replica` : name);

/** @param {Status} status */
export function subscriptions(status) {
  const plots = plotter(status);
  const own = new Map(status.subscriptions.map((it) => [it.name, it]));
  const names = new Set([...own.keys(), ...(status.fleet?.subscriptions.map((it) => it.name) ?? [])]);
  const cards = [...names].sort().map((name) => {
    const it = own.get(name);
    const elsewhere = h("div.heading", {}, h("h3", {}, name), h("span.dim", {}, "Not in this replica"));
    const parts = it ? card(it, plots(name)) : [elsewhere];
    return h("article.panel.card", { key: name, "aria-label": name }, ...parts, status.fleet && inAllReplicas(name));
  });
  const scope = status.fleet ? " in this replica" : "";
  const note = h("span.dim", {}, `The last minute${scope}. Each reading has one scale for all.`);
  return h("section", { id: "subscriptions" }, h("div.heading", {}, h("h2", {}, "Subscriptions"), note), ...cards);
}

/**
 * @param {Subscription} it
 * @param {View[]} plots
 */
function card(it, plots) {
  const { name, counts, paused } = it;
  const action = actions.get(name) ?? new Action();
  actions.set(name, action);
  const suffix = service.status?.fleet ? " here" : "";
  // Two buttons, so that asking twice asks for the same.
  const control = (/** @type {string} */ verb, /** @type {string} */ doing, /** @type {boolean} */ isSo) => {
    const ask = () => steer("POST", `${pathOf(name)}/${verb.toLowerCase()}`).then(() => `${verb}d ${here(name)}`);
    const off = isSo || isStale() || action.isBusy;
    return button(verb + suffix, () => action.run(`${doing} ${name}`, ask), {
      off,
      "aria-label": `${verb} ${here(name)}`,
    });
  };
  const status = isStale() ? "unknown" : it.status;
  const waiting = tally({ "at the broker": it.backlog, "on the timer": it.pending_retries });
  const { retried, dead_lettered: dead, crashes: crashed, dropped, restarts } = counts;
  const totals = [`${number(counts.acked)} acked`, ...tally({ retried, dead, crashed, dropped, restarts })];
  return [
    h(
      "div.about",
      {},
      h("div.heading", {}, h("h3", {}, name), h(`span.badge.${status}`, {}, status), h("span.dim", {}, it.source)),
      h(
        "p",
        {},
        `${number(it.running)} of ${number(it.workers)} workers busy`,
        it.rate && h("b.warn", {}, ` · rate limit ${rate(it.rate)}`),
      ),
      h("p.dim", {}, it.mailbox === null ? "automatic mailbox" : `mailbox of ${number(it.mailbox)}`),
    ),
    h("div.plots", {}, ...plots),
    h(
      "div.buttons",
      {},
      control("Pause", "Pausing", paused),
      control("Resume", "Resuming", !paused),
      button(`Tune${suffix}…`, () => tuneHere(it, action), { off: isStale(), "aria-label": `Tune ${here(name)}` }),
      action.view(),
    ),
    h("p.dim.totals", {}, [...waiting, ...totals].join(" · ")),
    it.partitions.length > 0 && partitionLine(it),
  ];
}

/**
 * @param {Subscription} opened
 * @param {Action} action
 */
function tuneHere(opened, action) {
  const { name } = opened;
  return tune({
    name: here(name),
    note: "In this replica, until it restarts.",
    limits: () => [service.status?.subscriptions.find((it) => it.name === name) ?? opened],
    isStale,
    send: (changes) => steer("POST", `${pathOf(name)}/tune`, changes).then(() => ""),
    action,
  });
}
