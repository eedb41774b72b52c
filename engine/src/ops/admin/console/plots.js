/** The last minute of each subscription. One reading has the same scale for all of them, from zero. */

/** @import { Status, Subscription } from "./api.js" */
import { h } from "./dom.js";
import { HISTORY_MS, service } from "./service.js";
import { compact } from "./words.js";

/**
 * @typedef {object} Reading
 * @property {string} title
 * @property {string} unit
 * @property {(now: Subscription, before: Subscription, seconds: number) => number} of NaN leaves a gap.
 */

/** @type {Reading[]} */
const READINGS = [
  { title: "Backlog", unit: "", of: (now) => now.backlog ?? Number.NaN },
  { title: "Mailbox", unit: "", of: (now) => now.queued + now.parked },
  { title: "Acked", unit: "/s", of: (now, before, seconds) => (now.counts.acked - before.counts.acked) / seconds },
  {
    title: "Mean call",
    unit: " ms",
    of: ({ handler_time: now }, { handler_time: before }) =>
      (1000 * (now.seconds - before.seconds)) / (now.count - before.count),
  },
];

/**
 * @param {Reading} reading
 * @param {Status} status
 * @returns {Map<string, {x: number, value: number}[]>} By subscription. `x` is in seconds, and ends at 60.
 */
function series(reading, status) {
  const points = new Map(
    status.subscriptions.map(({ name }) => [name, /** @type {{x: number, value: number}[]} */ ([])]),
  );
  for (const [place, now] of service.history.entries()) {
    const before = service.history[place - 1] ?? now;
    const earlier = new Map(before.subscriptions.map((it) => [it.name, it]));
    const seconds = (Date.parse(now.time) - Date.parse(before.time)) / 1000;
    const x = (HISTORY_MS + Date.parse(now.time) - Date.parse(status.time)) / 1000;
    for (const it of now.subscriptions) {
      points.get(it.name)?.push({ x, value: reading.of(it, earlier.get(it.name) ?? it, seconds) });
    }
  }
  return points;
}

/** @param {number} peak The result is the next of 1, 2, 5, 10, 20 and so on. */
function scaleFor(peak) {
  const power = 10 ** Math.floor(Math.log10(Math.max(peak, 1)));
  return power * ([1, 2, 5].find((step) => step * power >= peak) ?? 10);
}

/** @param {Status} status The result gives a subscription's plots. */
export function plotter(status) {
  const columns = READINGS.map((reading) => {
    const points = series(reading, status);
    const peak = [...points.values()].flat().reduce((peak, { value }) => Math.max(peak, value || 0), 0);
    return { ...reading, points, top: scaleFor(peak) };
  });
  return (/** @type {string} */ name) =>
    columns.map(({ title, unit, points, top }) => {
      const own = points.get(name) ?? [];
      const latest = own.at(-1)?.value ?? Number.NaN;
      const bars = own.map(({ x, value }) => (value > 0 ? `M${x - 0.5} 100v${-Math.max(2, (100 * value) / top)}` : ""));
      return h(
        "figure",
        {},
        h("figcaption", {}, title, h("b", {}, Number.isFinite(latest) ? compact(latest) + unit : "–")),
        h("small.scale", {}, compact(top) + unit),
        h(
          "svg",
          { viewBox: "0 0 60 100", preserveAspectRatio: "none", "aria-hidden": true },
          h("path", { d: bars.join("") }),
        ),
      );
    });
}
