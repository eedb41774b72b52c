/** Looking up one entity's committed state and reminders. */

import { read } from "./api.js";
import { Action, button, field, form } from "./controls.js";
import { h, showDialog } from "./dom.js";
import { isStale } from "./service.js";
import { ago, clock } from "./words.js";

/**
 * @typedef {{name: string, due: string, payload?: string, payload_base64?: string}} Reminder
 * @typedef {{key: string, state_text: string, reminders?: Reminder[]}} Entity
 */

const MAX_SHOWN = 100_000;
const MAX_REMINDERS = 100;

/** @param {string} name */
export function lookUp(name) {
  const action = new Action();
  const draft = { key: "" };
  /** @type {Entity | undefined} */
  let entity;
  let readAt = 0;
  const find = async () => {
    [entity, readAt] = [undefined, Date.now()];
    entity = await read(`subscriptions/${encodeURIComponent(name)}/entity`, { key: draft.key });
    return "";
  };
  return showDialog((close) => [
    `An entity of ${name}`,
    form(
      field("Key", draft, "key", { autofocus: true, hint: "A tuple's parts are joined by dots." }),
      h(
        "div.buttons",
        {},
        button("Close", close),
        button("Look up", () => action.run("Looking up", find), {
          type: "submit",
          class: "primary",
          off: action.isBusy || isStale(),
        }),
      ),
    ),
    action.view(),
    ...(entity ? contents(entity, readAt) : []),
  ]);
}

/**
 * @param {Entity} entity
 * @param {number} readAt
 */
function contents({ key, state_text: state, reminders = [] }, readAt) {
  const row = (/** @type {Reminder} */ { name, due, payload, payload_base64 }) =>
    h("li", {}, h("b", {}, `Reminder ${name}`), ` at ${clock(due)}: `, (payload ?? payload_base64)?.slice(0, 200));
  const more = reminders.length - MAX_REMINDERS;
  return [
    h("p.dim", {}, `“${key}” as committed, read ${ago(readAt)}`),
    h("pre", {}, state.slice(0, MAX_SHOWN), state.length > MAX_SHOWN && "\n… `entity show` has the rest."),
    h("ul", {}, ...reminders.slice(0, MAX_REMINDERS).map(row), more > 0 && h("li.dim", {}, `And ${more} more.`)),
  ];
}
