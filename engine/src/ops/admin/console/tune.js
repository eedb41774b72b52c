/** The dialog that changes a subscription's limits, in one replica or in all. */

/** @import { Limits } from "./api.js" */
import { Action, button, field, filledIn, form } from "./controls.js";
import { h, showDialog } from "./dom.js";
import { rate } from "./words.js";

/**
 * @typedef {object} Target
 * @property {string} name As in "billing in all replicas".
 * @property {string} note How long a change holds.
 * @property {() => Limits[]} limits Those of each replica, as they are now.
 * @property {() => boolean} isStale
 * @property {(changes: object) => Promise<string>} send Gives what to add to the result.
 * @property {Action} action Where the result is shown once the dialog has closed.
 */

/** @param {Target} target A field follows the service until it is edited, and only edited ones are sent. */
export function tune({ name, note, limits, isStale, send, action: outside }) {
  const action = new Action();
  /** @type {Record<string, string>} */
  const draft = {};
  return showDialog((close) => {
    const changes = filledIn(draft);
    const apply = async () => {
      const more = await send(changes);
      const pairs = Object.entries(changes).map((pair) => pair.join(" "));
      outside.tell(`Tuned ${name}: ${pairs.join(", ")}${more}`);
      close();
      return "";
    };
    /**
     * @param {string} label
     * @param {keyof Limits} key
     */
    const setting = (label, key, help = "") => {
      const values = [...new Set(limits().map((it) => (key === "rate" ? rate(it.rate) : `${it[key] ?? ""}`)))];
      const now = values.map((value) => value || "automatic").join(" or ") || "not running";
      return field(label, draft, key, {
        initial: values.length === 1 ? values[0] : "",
        hint: `${isStale() ? "Last seen" : "Now"} ${now}. ${help}`,
        inputmode: key === "rate" ? "text" : "numeric",
        autofocus: key === "workers",
      });
    };
    const off = isStale() || action.isBusy || !Object.keys(changes).length;
    return [
      `Tune ${name}`,
      h("p.dim", {}, note),
      form(
        setting("Workers", "workers"),
        setting("Mailbox", "mailbox"),
        setting("Rate limit", "rate", "As in 100/s, 5/10m or none."),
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
