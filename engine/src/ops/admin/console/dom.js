/**
 * The page as a function of its state. Strings only ever become text nodes, so no payload can become markup, and
 * elements are changed in place, so the focus and a selection stay.
 */

/**
 * @typedef {Record<string, unknown>} Attributes Those that begin with `on` are listeners. `key` names a list's item.
 * @typedef {{tag: string, attributes: Attributes, children: Child[]}} View
 * @typedef {View | string | false | null | undefined} Child
 */

const SVG = new Set(["svg", "path"]);
/** @type {WeakMap<Node, {key: string, attributes: Attributes}>} */
const drawn = new WeakMap();
/** @type {Map<Element, () => Child[]>} */
const roots = new Map();

/**
 * @param {string} selector A tag and its classes, as in `p.dim`.
 * @param {Attributes} attributes
 * @param {...Child} children
 * @returns {View}
 */
export function h(selector, attributes = {}, ...children) {
  const [tag = "", ...classes] = selector.split(".");
  return { tag, attributes: { class: classes.join(" ") || null, ...attributes }, children };
}

/**
 * @param {Element} parent
 * @param {Child[]} children One that is left out keeps its place in the count, so the others keep their elements.
 */
function patch(parent, children) {
  const unused = new Map([...parent.childNodes].map((node) => [drawn.get(node)?.key, node]));
  unused.delete(undefined);
  const nodes = children.flatMap((child, place) => {
    if (!child) return [];
    const key = typeof child === "string" ? `${place}` : `${child.tag} ${child.attributes.key ?? place}`;
    const node = unused.get(key) ?? create(child);
    unused.delete(key);
    if (typeof child !== "string") update(/** @type {Element} */ (node), child);
    else if (node.nodeValue !== child) node.nodeValue = child;
    drawn.set(node, { key, attributes: typeof child === "string" ? {} : child.attributes });
    return [node];
  });
  for (const node of unused.values()) node.remove();
  for (const [place, node] of nodes.entries()) {
    if (parent.childNodes[place] !== node) parent.insertBefore(node, parent.childNodes[place] ?? null);
  }
}

/** @param {View | string} child */
function create(child) {
  if (typeof child === "string") return document.createTextNode(child);
  const { tag } = child;
  return SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

/**
 * @param {Element} element
 * @param {View} view
 */
function update(element, { attributes, children }) {
  // First, since a `select` takes only the value of an option that it has.
  patch(element, children);
  const before = drawn.get(element)?.attributes ?? {};
  for (const name of Object.keys({ ...before, ...attributes })) {
    const value = attributes[name] ?? false;
    if (name === "key" || value === before[name]) continue;
    if (name.startsWith("on") || (name === "value" && element.matches("input, select"))) {
      if (Reflect.get(element, name) !== value) Reflect.set(element, name, value);
    } else if (value === false) element.removeAttribute(name);
    else element.setAttribute(name, String(value));
  }
}

/** Brings the page up to date. If the focused element goes, the part of the page around it takes the focus. */
export function render() {
  const focused = document.activeElement;
  const around = focused?.parentElement?.closest("[tabindex]");
  for (const [root, view] of roots) patch(root, view());
  if (!focused?.isConnected) focus(around);
}

/** @param {Element | null | undefined} element */
function focus(element) {
  if (element instanceof HTMLElement) element.focus({ preventScroll: true });
}

/** @param {() => Child[]} view */
export function showPage(view) {
  roots.set(document.body, view);
  render();
}

/**
 * Shows a modal dialog, and then gives the focus back. Escape closes it too.
 * @param {(close: () => void) => [string, ...Child[]]} view Its title, and then its content.
 */
export async function showDialog(view) {
  const opener = document.activeElement;
  const around = opener?.closest("[tabindex]");
  const dialog = document.body.appendChild(document.createElement("dialog"));
  roots.set(dialog, () => {
    const [title, ...content] = view(() => dialog.close());
    dialog.ariaLabel = title;
    return [h("div", { tabindex: -1 }, h("h2", {}, title), ...content)];
  });
  render();
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve));
  roots.delete(dialog);
  dialog.remove();
  if (!opener?.isConnected) focus(around);
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}
