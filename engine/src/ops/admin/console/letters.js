/** Dead letters: groups by cause, pages of letters, one letter, and replay. */

/** @import { Letter, Report } from "./api.js" */
import { call } from "./api.js";
import { attempt, button, byId, clock, fill, make, row, tell } from "./dom.js";

/** @typedef {Record<string, string>} Selection */

const PAGE = "10";
const MAX_SHOWN = 100_000;
const dialog = /** @type {HTMLDialogElement} */ (byId("letter"));

/** Counting reads every letter, so it is done when asked for and not on a timer. */
async function showGroups() {
  /** @type {{subscription: string, cause: string, count: number}[]} */
  const groups = await call("GET", "dead/counts");
  const rows = groups.map(({ subscription, cause, count }) =>
    row(
      1,
      make("b", "", cause),
      subscription,
      count.toLocaleString("en"),
      button("View", () => showPage({ subscription, cause })),
      button("Replay", () => replay({ subscription, cause })),
    ),
  );
  byId("groups").replaceChildren(...(rows.length ? rows : [row(0, make("span", "dim", "None."))]));
  tell("viewing", "");
  byId("letters").replaceChildren();
  byId("more").hidden = true;
}

/** @param {Selection} selection */
async function showPage(selection) {
  /** @type {{letters: Letter[], next: string | null}} */
  const { letters, next } = await call("GET", `dead?${new URLSearchParams({ ...selection, limit: PAGE })}`);
  const rows = letters.map(({ id, time, error }) =>
    row(
      1,
      clock(time),
      error,
      button("Open", () => showLetter(id)),
    ),
  );
  tell("viewing", `Letters of ${selection.subscription}: ${selection.cause}`);
  byId("letters").replaceChildren(...rows);
  byId("more").hidden = !next;
  byId("more").onclick = attempt(() => showPage({ ...selection, after: next ?? "" }));
}

/** @param {string} id */
async function showLetter(id) {
  /** @type {Letter} */
  const letter = await call("GET", `dead/letter?${new URLSearchParams({ id })}`);
  const { subject, time, cause, attempts, error, headers = [] } = letter;
  const facts = [
    ...Object.entries({ id, subject, time, cause, attempts: String(attempts), error }),
    ...headers.map(([name, value]) => ["header", `${name}: ${value}`]),
  ];
  fill(byId("facts"), ...facts.map((fact) => row(1, ...fact)));
  const payload = letter.payload ?? `Not text. In base64:\n${letter.payload_base64}`;
  fill(byId("payload"), payload.slice(0, MAX_SHOWN), payload.length > MAX_SHOWN ? "\n… `dead show` has the rest." : "");
  byId("replay-one").onclick = attempt(() => {
    dialog.close();
    return replay({ id });
  });
  dialog.showModal();
}

/** @param {Selection} select */
async function replay(select) {
  await follow(await call("POST", "dead/replay", { select }));
}

/** @param {Report | null} report Shown until its replay has ended. */
async function follow(report) {
  let latest = report;
  while (latest) {
    const { succeeded, failed, failures, stopped, is_done } = latest;
    const totals = `${succeeded} replayed, ${failed} failed again.`;
    byId("replay").hidden = false;
    byId("stop").hidden = is_done;
    tell(
      "progress",
      `${is_done ? "Last replay" : "Replaying"}: ${totals} ${stopped ? `Stopped early: ${stopped}` : ""}`,
    );
    fill(byId("failures"), ...failures.slice(0, 5).map(([id, error]) => make("li", "", `${id}: ${error}`)));
    if (is_done) break;
    await new Promise((resolve) => setTimeout(resolve, 300));
    latest = await call("GET", "dead/replay");
  }
  await showGroups();
}

export const refreshLetters = attempt(async () => follow(await call("GET", "dead/replay")));

byId("refresh").onclick = refreshLetters;
byId("stop").onclick = attempt(() => call("DELETE", "dead/replay"));
byId("close").onclick = () => dialog.close();
