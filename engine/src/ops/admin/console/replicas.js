/** Every replica that this one knows of. The list keeps its height, so that no button below it moves. */

/** @import { Fleet, Peer, Status } from "./api.js" */
import { panel } from "./attention.js";
import { h } from "./dom.js";
import { isFleetStale } from "./service.js";
import { ago, clock, nameOf, partitions } from "./words.js";

/**
 * @param {Status} status
 * @param {Fleet} fleet
 */
export function replicaList(status, fleet) {
  const rows = [...fleet.replicas].sort((a, b) => Number(b.trouble) - Number(a.trouble)).map((it) => row(it, status));
  const silent = fleet.replicas.filter((it) => it.status === "silent").length;
  const counts = `${fleet.replicas.length - silent} answering${silent ? `, ${silent} silent` : ""}`;
  const scrolls = rows.length > 3 ? "; the list scrolls" : "";
  const age = `out of date, from ${ago(Date.now() - 1000 * fleet.age_seconds)}`;
  return panel("replicas", `Replicas (${fleet.stale ? age : counts}${scrolls})`, rows, "None has reported yet.");
}

/**
 * @param {Peer} it
 * @param {Status} status
 */
function row(it, { replica }) {
  const word = isFleetStale() ? "unknown" : it.status;
  const facts = [
    `version ${it.version}`,
    `pid ${it.pid}`,
    it.status === "silent"
      ? `last heard ${ago(Date.now() - 1000 * it.heard_seconds_ago)}`
      : `up since ${clock(it.since)}`,
    ...Object.entries(it.partitions).map(
      ([name, held]) => `${name}: ${held.length ? partitions(held) : "standing by"}`,
    ),
    it.omitted_subscriptions > 0 && `${it.omitted_subscriptions} subscriptions are not in the totals`,
    it.id === replica.id && "serves this page",
  ];
  return h(
    "li",
    { key: it.id },
    h(`span.badge.${word}`, {}, word),
    h("b", {}, ` ${nameOf(it)} `),
    h("span.dim", {}, facts.filter(Boolean).join(" · ")),
  );
}
