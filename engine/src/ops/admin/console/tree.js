/** The supervision tree: a card for each subscription, with its plots and controls. */

/** @import { Subscription } from "./api.js" */
import { call } from "./api.js";
import { attempt, button, byId, fill, make } from "./dom.js";

const POINTS = 60;
/** How long a call runs before its card names its message, in seconds. */
const LONG_CALL = 10;
const number = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });

/** The last minute of one reading. Its axis starts at zero. */
class Plot {
  /** @type {number[]} */
  values = [];
  reading = make("b");
  canvas = Object.assign(make("canvas"), { width: 360, height: 96 });

  /**
   * @param {string} title
   * @param {string} unit
   */
  constructor(title, unit) {
    this.unit = unit;
    this.element = make("figure", "", make("figcaption", "", title, this.reading), this.canvas);
  }

  /** @param {number} value NaN leaves a gap. */
  add(value) {
    this.values = [...this.values.slice(1 - POINTS), value];
    const peak = Math.max(0, ...this.values.filter(Number.isFinite));
    fill(this.reading, Number.isFinite(value) ? `${number.format(value)}${this.unit}` : "–");
    this.canvas.title = `The last minute; its peak is ${number.format(peak)}${this.unit}`;
    const pen = this.canvas.getContext("2d");
    if (!pen) return;
    const { width, height } = this.canvas;
    const step = width / POINTS;
    pen.clearRect(0, 0, width, height);
    pen.fillStyle = getComputedStyle(this.canvas).color;
    for (const [index, point] of this.values.entries()) {
      const bar = (point / peak) * (height - 8) || 0;
      pen.fillRect(width - (this.values.length - index) * step, height - bar, step - 1.5, bar);
    }
  }
}

class Card {
  badge = make("span");
  actors = make("div", "dim");
  totals = make("div", "dim");
  notes = make("ul", "notes");
  rate = new Plot("Acked", "/s");
  latency = new Plot("Mean latency", " ms");
  depth = new Plot("Mailbox", "");
  workers = Object.assign(make("input"), { type: "number", min: "1", required: true });
  toggle = button("", () => this.steer(this.state.paused ? "resume" : "pause"));
  /** @type {{state: Subscription, at: number} | undefined} */
  sampled;

  /** @param {Subscription} state */
  constructor(state) {
    this.state = state;
    this.workers.onchange = attempt(async () => {
      if (this.workers.reportValidity()) await this.steer("tune", { workers: this.workers.valueAsNumber });
    });
    const title = make("div", "row", make("h3", "", state.name), this.badge, make("span", "dim", state.source));
    const plots = [this.rate, this.latency, this.depth].map((plot) => plot.element);
    const controls = make("div", "controls", make("label", "row", "Workers", this.workers), this.toggle);
    const about = make("div", "", title, this.actors, this.totals);
    this.element = make("li", "branch", make("div", "panel card", about, ...plots, controls, this.notes));
  }

  /**
   * @param {string} action
   * @param {object} [body]
   */
  async steer(action, body) {
    this.show(await call("POST", `subscriptions/${encodeURIComponent(this.state.name)}/${action}`, body));
  }

  /** @param {Subscription} state */
  show(state) {
    this.state = state;
    const { counts } = state;
    this.badge.className = `badge ${state.status}`;
    fill(this.badge, state.status);
    fill(this.toggle, state.paused ? "Resume" : "Pause");
    if (document.activeElement !== this.workers) this.workers.value = String(state.workers);
    fill(
      this.actors,
      `consumer: ${state.running} of ${state.workers} workers busy`,
      tally({ "on the timer": state.pending_retries, "at the broker": state.backlog, restarts: counts.restarts }),
    );
    fill(
      this.totals,
      `${counts.acked.toLocaleString("en")} acked`,
      tally({ retried: counts.retried, dead: counts.dead_lettered, crashed: counts.crashes, dropped: counts.dropped }),
    );
    const seconds = Math.round(state.oldest_call_seconds ?? 0);
    const slow = seconds < LONG_CALL ? [] : [`a call has run for ${seconds} s on ${state.oldest_call_message}`];
    fill(
      this.notes,
      ...[...state.causes, ...slow].map((cause) => make("li", "cause", cause)),
      ...(state.news ? [make("li", "dim", state.news)] : []),
      ...state.advice.map((advice) => make("li", "dim", `To do: ${advice}`)),
    );
  }

  sample() {
    const { state, sampled } = this;
    const at = performance.now();
    this.sampled = { state, at };
    // Totals fall when the service has restarted.
    if (!sampled || state.counts.acked < sampled.state.counts.acked) return;
    const [time, before] = [state.handler_time, sampled.state.handler_time];
    this.rate.add((1000 * (state.counts.acked - sampled.state.counts.acked)) / (at - sampled.at));
    this.latency.add((1000 * (time.seconds - before.seconds)) / (time.count - before.count));
    this.depth.add(state.queued + state.parked);
  }
}

/** @param {Record<string, number | null>} counts Those at zero are left out. */
function tally(counts) {
  const parts = Object.entries(counts).map(([what, count]) =>
    count ? ` · ${count.toLocaleString("en")} ${what}` : "",
  );
  return parts.join("");
}

/** @type {Map<string, Card>} */
const cards = new Map();

/** @param {Subscription[]} subscriptions */
export function showTree(subscriptions) {
  if (subscriptions.length !== cards.size || subscriptions.some(({ name }) => !cards.has(name))) {
    cards.clear();
    for (const state of subscriptions) cards.set(state.name, new Card(state));
    byId("subscriptions").replaceChildren(...[...cards.values()].map((card) => card.element));
  }
  for (const state of subscriptions) {
    cards.get(state.name)?.show(state);
    cards.get(state.name)?.sample();
  }
}
