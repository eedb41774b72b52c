/** One subscription in all replicas: its totals, what is overridden, and the controls that are stored. */

/** @import { Fleet, Override } from "./api.js" */
import { Action, button } from "./controls.js";
import { h, showDialog } from "./dom.js";
import { isFleetStale, service, steer } from "./service.js";
import { tune } from "./tune.js";
import { clock, number, rate, replicas, tally } from "./words.js";

const SETTINGS = { paused: "Pause", workers: "Workers", mailbox: "Mailbox", rate: "Rate limit" };

/** @type {Map<string, Action>} */
const actions = new Map();

/** @param {string} name */
const totalsOf = (name) => service.status?.fleet?.subscriptions.find((it) => it.name === name);

/** @param {Override} override */
const describe = ({ text, since }) => `${rate(text)} since ${clock(since)}`;

/**
 * Gives what to add to its result.
 * @param {string} name
 * @param {string} verb
 * @param {object} [body]
 */
async function order(name, verb, body) {
  /** @type {Fleet} */
  const fleet = await steer("POST", `fleet/subscriptions/${encodeURIComponent(name)}/${verb}`, body);
  const count = fleet.unconfirmed?.length;
  return count ? `; stored, but not confirmed by ${replicas(count)}` : "";
}

/** @param {string} name */
export function inAllReplicas(name) {
  const it = totalsOf(name);
  const [target, overrides, count] = [`${name} in all replicas`, it?.overrides ?? [], it?.replicas.length ?? 0];
  const action = actions.get(name) ?? new Action();
  actions.set(name, action);
  const off = isFleetStale() || action.isBusy;
  const isStored = overrides.some((override) => override.text === "paused");
  const control = (/** @type {string} */ verb, /** @type {string} */ doing, /** @type {boolean} */ isSo) => {
    const ask = async () => `${verb}d ${target}${await order(name, verb.toLowerCase())}`;
    const attributes = { off: off || isSo, "aria-label": `${verb} ${target}` };
    return button(`${verb} all`, () => action.run(`${doing} ${target}`, ask), attributes);
  };
  const tuneAll = () =>
    tune({
      name: target,
      note: "For each replica, also those that start later, until it is lifted.",
      limits: () => totalsOf(name)?.replicas ?? [],
      isStale: isFleetStale,
      send: (changes) => order(name, "tune", changes),
      action,
    });
  const status = isFleetStale() || !it ? "unknown" : it.status;
  const { acked = 0, retried = 0, dead_lettered: dead = 0, dropped = 0 } = it?.counts ?? {};
  const totals = [
    `${number(it?.running ?? 0)} of ${number(it?.workers ?? 0)} workers busy`,
    `${number(acked)} acked`,
    ...tally({ retried, dead, dropped, queued: it?.queued ?? 0 }),
  ];
  return h(
    isFleetStale() ? "div.fleet.stale" : "div.fleet",
    { key: "fleet" },
    h(
      "div.about",
      {},
      h(
        "div.heading",
        {},
        h("b", {}, `In ${replicas(count)}`),
        h(`span.badge.${status}`, {}, status === "paused" && it?.paused ? `${it.paused} of ${count} paused` : status),
      ),
      h("p.dim.totals", {}, totals.join(" · ")),
      h("p.warn.totals", {}, overrides.length > 0 && `Overridden: ${overrides.map(describe).join(" · ")}`),
    ),
    h(
      "div.buttons",
      {},
      control("Pause", "Pausing", isStored && it?.paused === count),
      control("Resume", "Resuming", !isStored && !it?.paused),
      button("Tune all…", tuneAll, { off: isFleetStale(), "aria-label": `Tune ${target}` }),
      button("Lift…", () => lift(name), { off: off || !overrides.length, "aria-label": `Lift overrides of ${name}` }),
      action.view(),
    ),
  );
}

/** @param {string} name Every setting keeps its row, so that no button moves. */
function lift(name) {
  const action = new Action();
  return showDialog((close) => {
    const rows = Object.entries(SETTINGS).map(([setting, label]) => {
      const override = totalsOf(name)?.overrides.find((it) => it.setting === setting);
      const ask = async () => `Lifted: ${override?.text}${await order(name, "lift", { settings: [setting] })}`;
      const off = !override || isFleetStale() || action.isBusy;
      return h(
        "li",
        {},
        h("div.text", {}, h("b", {}, label), h("p.dim", {}, override ? describe(override) : "not overridden")),
        button("Lift", () => action.run("Lifting", ask), { off, "aria-label": `Lift ${label.toLowerCase()}` }),
      );
    });
    return [
      `Overrides of ${name}`,
      h("p.dim", {}, "Once one is lifted, every replica goes back to its code and settings."),
      h("ul.rows", {}, ...rows),
      action.view(),
      h("div.buttons", {}, button("Close", close, { autofocus: true })),
    ];
  });
}
