/** Buttons that are safe to click twice, fields, and the result that is shown beside them. */

/** @import { Attributes, Child } from "./dom.js" */
import { h, render } from "./dom.js";
import { clock, explain } from "./words.js";

// The second click of a double click may land on a button that the first one brought there.
for (const type of /** @type {const} */ (["mousedown", "click"])) {
  const ignoreRepeat = (/** @type {MouseEvent} */ event) => {
    if (event.detail < 2 || !(event.target instanceof Element) || event.target.matches(".repeats")) return;
    if (!event.target.matches("button, dialog")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  document.addEventListener(type, ignoreRepeat, true);
}

/**
 * @param {string} label
 * @param {(event: Event) => unknown} act
 * @param {Attributes & {off?: unknown}} attributes One that is `off` keeps the focus, as a disabled one would not.
 */
export function button(label, act, { off, ...attributes } = {}) {
  const onclick = (/** @type {Event} */ event) => {
    event.preventDefault();
    if (!off) act(event);
  };
  return h("button", { type: "button", onclick, "aria-disabled": Boolean(off), ...attributes }, label);
}

/**
 * A labelled input, or with `choices` a menu, that edits `draft[name]`.
 * @param {string} label
 * @param {Record<string, string | undefined>} draft
 * @param {string} name
 * @param {Attributes & {initial?: string, hint?: string, choices?: string[]}} attributes
 */
export function field(label, draft, name, { initial = "", hint, choices, ...attributes } = {}) {
  const oninput = (/** @type {{target: HTMLInputElement}} */ { target }) => {
    draft[name] = target.value;
    render();
  };
  const options = choices ? ["", ...choices].map((value) => h("option", { key: value, value }, value || "all")) : [];
  const all = { value: draft[name] ?? initial, oninput, "aria-label": label, autocomplete: "off", ...attributes };
  return h("label", {}, label, h(choices ? "select" : "input", all, ...options), hint && h("small.dim", {}, hint));
}

/** @param {...Child} children Enter in a field presses the button of the type `submit`, if there is one. */
export function form(...children) {
  return h("form", { onsubmit: (/** @type {Event} */ event) => event.preventDefault() }, ...children);
}

/** @param {Record<string, string | undefined>} draft */
export function filledIn(draft) {
  return Object.fromEntries(
    Object.entries(draft).flatMap(([name, text]) => (text?.trim() ? [[name, text.trim()]] : [])),
  );
}

/** What the operator has asked of one group of controls, one thing at a time, and what came of it. */
export class Action {
  isBusy = false;
  hasFailed = false;
  text = "";

  /**
   * @param {string} doing Shown meanwhile.
   * @param {() => Promise<string>} work Gives what to show afterwards.
   */
  async run(doing, work) {
    if (this.isBusy) return;
    Object.assign(this, { isBusy: true, hasFailed: false, text: `${doing}…` });
    render();
    try {
      this.tell(await work());
    } catch (error) {
      this.tell(`${doing}: ${explain(error)}`, true);
    }
    this.isBusy = false;
    render();
  }

  /** @param {string} text */
  tell(text, hasFailed = false) {
    Object.assign(this, { hasFailed, text: text && `${text} (${clock(Date.now())})` });
  }

  view() {
    return h(this.hasFailed ? "p.result.bad" : "p.result", { role: "status" }, this.text);
  }
}
