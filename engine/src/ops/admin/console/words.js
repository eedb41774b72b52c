/** Numbers, times and selections as the page says them. */

/** @import { Replica, Selection } from "./api.js" */

/** @param {number} value */
export const number = (value) => value.toLocaleString("en");

export const compact = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" }).format;

/** @param {number} count */
export const letters = (count) => `${number(count)} ${count === 1 ? "letter" : "letters"}`;

/** @param {number} count */
export const replicas = (count) => `${number(count)} ${count === 1 ? "replica" : "replicas"}`;

/** @param {number[]} numbers */
export const partitions = (numbers) => `${numbers.length === 1 ? "partition" : "partitions"} ${numbers.join(", ")}`;

/** @param {Replica} replica Several may share a host, so its id is part of it. */
export const nameOf = ({ host, id }) => (host ? `${host} (${id.slice(0, 8)})` : id.slice(0, 8));

/** @param {string | number} time It is shown in UTC, as logs and selections have it. */
export function clock(time) {
  const [day, hour = ""] = new Date(time).toISOString().split("T");
  return `${new Date().toISOString().startsWith(`${day}`) ? "" : `${day} `}${hour.slice(0, 8)} UTC`;
}

/** @param {number} time From `Date.now()`. */
export function ago(time) {
  const seconds = Math.floor((Date.now() - time) / 1000);
  return seconds < 3 ? "just now" : seconds < 120 ? `${seconds} s ago` : `${Math.floor(seconds / 60)} min ago`;
}

/** @param {string | null} limit */
export const rate = (limit) => limit?.replace(/\/1s$/, "/s") ?? "none";

/** @param {Record<string, number | null>} counts Those at zero are left out. */
export function tally(counts) {
  return Object.entries(counts).flatMap(([what, count]) => (count ? [`${number(count)} ${what}`] : []));
}

/** @param {unknown} error */
export const explain = (error) => (error instanceof Error ? error.message : String(error));

/** @param {Selection} select */
export function describe({ subscription, cause, error, since, until, id, after }) {
  /** @param {string} time */
  const when = (time) => (/^\d{4}-\d\d-\d\dT/.test(time) && Date.parse(time) ? clock(time) : time);
  const parts = [
    subscription ?? "all subscriptions",
    cause,
    error && `“${error}”`,
    since && `since ${when(since)}`,
    until && `until ${when(until)}`,
    after && `after ${after}`,
  ];
  return id ?? parts.filter(Boolean).join(" · ");
}
