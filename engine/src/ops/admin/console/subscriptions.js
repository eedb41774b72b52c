/** A card for each subscription, with its plots and controls. The cards never change places. */

/** @import { Status, Subscription } from "./api.js" */
/** @import { View } from "./dom.js" */
import { Action, button, field, filledIn, form } from "./controls.js";
import { h, showDialog } from "./dom.js";
import { plotter } from "./plots.js";
import { isStale, service, steer } from "./service.js";
import { number, rate, tally } from "./words.js";

/** @type {Map<string, Action>} */
const actions = new Map();

/** @param {string} name */
const pathOf = (name) => `subscriptions/${encodeURIComponent(name)}`;

/** @param {Status} status */
export function subscriptions(status) {
  const plots = plotter(status);
  const cards = status.subscriptions.map((it) => card(it, plots(it.name)));
  const note = h("span.dim", {}, "The last minute. Each reading has one scale for all.");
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
  // Two buttons, so that asking twice asks for the same.
  const control = (/** @type {string} */ verb, /** @type {string} */ doing, /** @type {boolean} */ isSo) => {
    const ask = () => steer("POST", `${pathOf(name)}/${verb.toLowerCase()}`).then(() => `${verb}d ${name}`);
    const off = isSo || isStale() || action.isBusy;
    return button(verb, () => action.run(`${doing} ${name}`, ask), { off, "aria-label": `${verb} ${name}` });
  };
  const status = isStale() ? "unknown" : it.status;
  const waiting = tally({ "at the broker": it.backlog, "on the timer": it.pending_retries });
  const { retried, dead_lettered: dead, crashes: crashed, dropped, restarts } = counts;
  const totals = [`${number(counts.acked)} acked`, ...tally({ retried, dead, crashed, dropped, restarts })];
  return h(
    "article.panel.card",
    { key: name, "aria-label": name },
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
      button("Tune…", () => tune(it, action), { off: isStale(), "aria-label": `Tune ${name}` }),
      action.view(),
    ),
    h("p.dim.totals", {}, [...waiting, ...totals].join(" · ")),
  );
}

/**
 * A field follows the service until it is edited, and only edited ones are sent.
 * @param {Subscription} opened
 * @param {Action} onCard
 */
function tune(opened, onCard) {
  const { name } = opened;
  const action = new Action();
  /** @type {Record<string, string>} */
  const draft = {};
  return showDialog((close) => {
    const it = service.status?.subscriptions.find((it) => it.name === name) ?? opened;
    const changes = filledIn(draft);
    const apply = async () => {
      await steer("POST", `${pathOf(name)}/tune`, changes);
      const pairs = Object.entries(changes).map((pair) => pair.join(" "));
      onCard.tell(`Tuned ${name}: ${pairs.join(", ")}`);
      close();
      return "";
    };
    const setting = (/** @type {string} */ label, /** @type {string} */ key, /** @type {string} */ now, help = "") =>
      field(label, draft, key, {
        initial: now,
        hint: `${isStale() ? "Last seen" : "Now"} ${now || "automatic"}. ${help}`,
        inputmode: key === "rate" ? "text" : "numeric",
        autofocus: key === "workers",
      });
    const off = isStale() || action.isBusy || !Object.keys(changes).length;
    return [
      `Tune ${name}`,
      h("p.dim", {}, "In this replica, until it restarts."),
      form(
        setting("Workers", "workers", `${it.workers}`),
        setting("Mailbox", "mailbox", `${it.mailbox ?? ""}`),
        setting("Rate limit", "rate", rate(it.rate), "As in 100/s, 5/10m or none."),
        h(
          "div.buttons",
          {},
          button("Cancel", close),
          button("Apply", () => action.run(`Tuning ${name}`, apply), { type: "submit", class: "primary", off }),
        ),
      ),
      action.view(),
    ];
  });
}
