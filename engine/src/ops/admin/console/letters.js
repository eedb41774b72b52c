/** Reading letters: pages of them, newest first, one whole letter, and a file of all. */

/** @import { Letter, Selection } from "./api.js" */
import { read } from "./api.js";
import { Action, button } from "./controls.js";
import { alone } from "./counts.js";
import { h, showDialog } from "./dom.js";
import { askToPurge } from "./purge.js";
import { askToReplay } from "./replay.js";
import { ago, clock, describe, letters, number } from "./words.js";

/** @typedef {{letters: Letter[], total: number, skipped: number, newer: string | null, older: string | null}} Page */

const PAGE = "10";
const MAX_SHOWN = 100_000;

/** @param {Selection} select */
export function showLetters(select) {
  const action = new Action();
  /** @type {Page | undefined} */
  let page;
  let [name, readAt] = ["newest", 0];
  const turnTo = (wanted = name) =>
    action.run("Reading", async () => {
      const get = () => read(`dead/pages/${wanted}`, { ...select, limit: PAGE });
      page = await alone(get);
      // Its letters have gone meanwhile.
      if (!page?.letters.length && wanted !== "newest") {
        wanted = "newest";
        page = await alone(get);
      }
      [name, readAt] = [wanted, Date.now()];
      return "";
    });
  const pager = (/** @type {string} */ label, /** @type {string | null | undefined} */ to) =>
    button(label, () => turnTo(to ?? name), { off: !to || action.isBusy, class: "repeats" });
  const row = (/** @type {Letter} */ { id, time, error }) =>
    h(
      "li",
      { key: id },
      h("div.text", {}, h("span.dim", {}, `${clock(time)} · ${id}`), h("div", {}, error)),
      button("Open", async () => (await showLetter(id)) && turnTo(), { "aria-label": `Open ${id}` }),
    );
  turnTo();
  return showDialog((close) => [
    `Letters of ${describe(select)}`,
    h(
      "div.buttons",
      {},
      button("Close", close, { autofocus: true }),
      pager("Newer", page?.newer),
      pager("Older", page?.older),
      pager("Reload", name),
      button("Export", () => action.run("Exporting", () => alone(() => download(select))), { off: action.isBusy }),
    ),
    action.view(),
    page && h("p.dim", {}, `${span(page)}, read ${ago(readAt)}`),
    page && h("ul.rows", {}, ...page.letters.map(row)),
  ]);
}

/** @param {Page} page */
function span({ letters, skipped, total }) {
  return total
    ? `${number(skipped + 1)} to ${number(skipped + letters.length)} of ${number(total)}, newest first`
    : "None";
}

/** @param {Selection} select The file is what `dead export` prints. */
async function download(select) {
  const lines = [];
  for (let rest = /** @type {Selection | null} */ (select); rest; ) {
    /** @type {{letters: Letter[], next: string | null}} */
    const { letters, next } = await read("dead/export", rest);
    lines.push(...letters.map((letter) => `${JSON.stringify(letter)}\n`));
    rest = next === null ? null : { ...select, after: next };
  }
  const href = URL.createObjectURL(new Blob(lines, { type: "application/x-ndjson" }));
  Object.assign(document.createElement("a"), { href, download: "dead-letters.jsonl" }).click();
  URL.revokeObjectURL(href);
  return `Exported ${letters(lines.length)}`;
}

/**
 * @param {string} id
 * @returns {Promise<boolean>} Whether it may have gone.
 */
async function showLetter(id) {
  const action = new Action();
  /** @type {Letter | undefined} */
  let letter;
  let mayBeGone = false;
  action.run("Reading", async () => {
    letter = await alone(() => read("dead/letter", { id }));
    return "";
  });
  await showDialog((close) => {
    const control = (/** @type {string} */ label, /** @type {(select: Selection) => Promise<boolean>} */ ask) => {
      const act = async () => {
        mayBeGone = await ask({ id });
        if (mayBeGone) close();
      };
      return button(label, act, { off: !letter });
    };
    return [
      `Letter ${id}`,
      h(
        "div.buttons",
        {},
        button("Close", close, { autofocus: true }),
        control("Replay…", askToReplay),
        control("Purge…", askToPurge),
      ),
      action.view(),
      ...(letter ? contents(letter) : []),
    ];
  });
  return mayBeGone || action.hasFailed;
}

/** @param {Letter} letter */
function contents({ id, headers = [], payload, payload_base64, ...rest }) {
  const facts = [
    ...Object.entries(rest).filter(([, value]) => value !== null),
    ...headers.map(([name, value]) => ["header", `${name}: ${value}`]),
  ];
  const text = payload ?? `Not text. In base64:\n${payload_base64}`;
  return [
    h("dl", {}, ...facts.flatMap(([name, value]) => [h("dt.dim", {}, name), h("dd", {}, `${value}`)])),
    h("pre", {}, text.slice(0, MAX_SHOWN), text.length > MAX_SHOWN && "\n… Export has the rest."),
  ];
}
