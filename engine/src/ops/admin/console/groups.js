/** The panel of dead letters: a selection, and its letters grouped by their error. */

/** @import { Groups, Selection } from "./api.js" */
/** @import { Child } from "./dom.js" */
import { button, field, filledIn, form } from "./controls.js";
import { counts, recount } from "./counts.js";
import { h } from "./dom.js";
import { showLetters } from "./letters.js";
import { askToPurge } from "./purge.js";
import { askToReplay, latestReplay } from "./replay.js";
import { isStale, service } from "./service.js";
import { ago, clock, describe, letters, number } from "./words.js";

/** @type {Record<string, string>} */
const draft = {};

export function deadLetters() {
  const { answer, askedAt, error, counting } = counts;
  const age = answer ? `Counted ${ago(askedAt)}` : counting && "Counting…";
  const choices = service.status?.subscriptions.map(({ name }) => name);
  return h(
    "section.panel",
    { id: "letters", tabindex: -1 },
    h("div.heading", {}, h("h2", {}, "Dead letters"), h("span.dim", {}, age)),
    form(
      field("Subscription", draft, "subscription", { choices }),
      field("Cause", draft, "cause", { choices: service.status?.letter_causes }),
      field("Since", draft, "since", { placeholder: "2h, or 2027-01-31" }),
      field("Until", draft, "until", { placeholder: "2027-01-31T09:00Z" }),
      field("Id", draft, "id"),
      button("Count", () => recount(selected()), { type: "submit" }),
    ),
    error && h("p.bad", { role: "alert" }, `Not counted: ${error}`),
    answer && list(answer),
    latestReplay(),
  );
}

/** The same object while nothing was changed, so that the groups stay while they are counted again. */
function selected() {
  const select = filledIn(draft);
  return JSON.stringify(select) === JSON.stringify(counts.select) ? counts.select : select;
}

/** @param {Groups} answer */
function list({ total, groups, unread }) {
  const { select } = counts;
  const others = total - groups.reduce((sum, { count }) => sum + count, 0);
  return h(
    "ul.rows",
    { id: "groups" },
    ...groups.map(({ subscription, cause, error, count, newest }) =>
      row(
        { ...select, subscription, cause, error },
        count,
        h("b", {}, subscription),
        h("span.dim", {}, ` ${cause} · newest ${clock(newest)}`),
        h("div", {}, error),
      ),
    ),
    others > 0 && h("li.dim", { key: "others" }, `${letters(others)} with rarer errors`),
    ...unread.map(({ subscription, error }) => h("li.bad", { key: subscription }, `${subscription}: ${error}`)),
    total > 0 && row(select, total, h("b", {}, "Total"), h("span.dim", {}, ` of ${describe(select)}`)),
    !total && !unread.length && h("li.dim", { key: "none" }, `None in ${describe(select)}.`),
  );
}

/**
 * @param {Selection} select
 * @param {number} count
 * @param {...Child} about
 */
function row(select, count, ...about) {
  const target = describe(select);
  const control = (/** @type {string} */ label, /** @type {(select: Selection) => unknown} */ act) =>
    button(label, () => act(select), { off: isStale(), "aria-label": `${label.replace("…", "")} ${target}` });
  return h(
    "li",
    { key: JSON.stringify(select) },
    h("b.count", {}, number(count)),
    h("div.text", {}, ...about),
    h("div.buttons", {}, control("View", showLetters), control("Replay…", askToReplay), control("Purge…", askToPurge)),
  );
}
