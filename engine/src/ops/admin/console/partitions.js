/** Who works on a subscription's partitions, as the replica that serves the page knows it. */

/** @import { Partition, Subscription } from "./api.js" */
import { button } from "./controls.js";
import { h, showDialog } from "./dom.js";
import { lookUp } from "./entity.js";
import { isStale, service } from "./service.js";
import { nameOf, number, tally } from "./words.js";

/** @param {Subscription} subscription */
export function partitionLine({ name, partitions }) {
  const here = partitions.filter((it) => it.is_here).length;
  const unowned = partitions.filter((it) => !it.owner).length;
  const lag = partitions.reduce((sum, it) => sum + (it.lag ?? 0), 0);
  const held = here || unowned ? `${here} of ${partitions.length} partitions here` : "Standing by";
  return h(
    "div.heading.totals",
    { key: "partitions" },
    button("Partitions…", () => showOwners(name), { "aria-label": `Partitions of ${name}` }),
    service.status?.with_entities.includes(name) &&
      button("Entity…", () => lookUp(name), { "aria-label": `Look up an entity of ${name}` }),
    h("span.dim", {}, [held, ...tally({ "without an owner": unowned, "not yet done": lag })].join(" · ")),
  );
}

/** @param {Partition} partition */
function ownerOf({ owner, is_here }) {
  if (!owner) return h("span.bad", {}, "none");
  const replica = is_here ? service.status?.replica : service.status?.fleet?.replicas.find((it) => it.id === owner);
  return `${replica ? nameOf(replica) : owner}${is_here ? ", which serves this page" : ""}`;
}

/** @param {string} name */
function showOwners(name) {
  return showDialog((close) => {
    const partitions = service.status?.subscriptions.find((it) => it.name === name)?.partitions ?? [];
    const rows = partitions.map((it) =>
      h("tr", {}, h("td", {}, `${it.partition}`), h("td", {}, ownerOf(it)), h("td", {}, number(it.lag ?? 0))),
    );
    const heads = ["Partition", "Owner", "Lag"].map((head) => h("th", {}, head));
    return [
      `Partitions of ${name}`,
      h("div.buttons", {}, button("Close", close, { autofocus: true })),
      isStale() && h("p.bad", {}, "Out of date: the service does not answer."),
      h("table", {}, h("thead", {}, h("tr", {}, ...heads)), h("tbody", {}, ...rows)),
    ];
  });
}
