/** Making elements. Strings only ever become text nodes, so no payload can become markup. */

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
export function make(tag, className = "", ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/**
 * Replaces an element's children unless they are the same, which keeps a selection alive.
 * @param {HTMLElement} element
 * @param {(Node | string)[]} children
 */
export function fill(element, ...children) {
  const draft = /** @type {HTMLElement} */ (element.cloneNode());
  draft.append(...children);
  if (!draft.isEqualNode(element)) element.replaceChildren(...draft.childNodes);
}

/**
 * A table row whose cell number `wide` takes the spare room.
 * @param {number} wide
 * @param {...(Node | string)} cells
 */
export function row(wide, ...cells) {
  return make("tr", "", ...cells.map((cell, index) => make("td", index === wide ? "text" : "", cell)));
}

/**
 * @param {string} id
 * @param {string} text Nothing hides it.
 */
export function tell(id, text) {
  fill(byId(id), text);
  byId(id).hidden = !text;
}

/** @param {unknown} error */
export function explain(error) {
  return error instanceof Error ? error.message : String(error);
}

/**
 * Wraps what the operator asks for, so that its failure is shown.
 * @param {() => Promise<unknown>} action
 */
export function attempt(action) {
  return () => {
    tell("notice", "");
    return action().catch((error) => tell("notice", explain(error)));
  };
}

/**
 * @param {string} label
 * @param {() => Promise<unknown>} action
 */
export function button(label, action) {
  return Object.assign(make("button", "", label), { onclick: attempt(action) });
}

/** @param {string} time */
export function clock(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return make("span", "dim", isToday ? date.toLocaleTimeString() : date.toLocaleString());
}
