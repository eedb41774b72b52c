/** Starting a replay or a dry run, and following it. */

/** @import { Replay, Selection } from "./api.js" */
import { Action, button, field, filledIn, form } from "./controls.js";
import { alone } from "./counts.js";
import { h, showDialog } from "./dom.js";
import { Question } from "./question.js";
import { isStale, service, steer } from "./service.js";
import { ago, clock, describe, number } from "./words.js";

const stopping = new Action();

/**
 * @param {Selection} select
 * @returns {Promise<boolean>} Whether the operator said yes.
 */
export async function askToReplay(select) {
  const question = new Question(select);
  /** @type {Record<string, string>} */
  const draft = {};
  /** @type {Replay | undefined} */
  let started;
  let hasReplayed = false;

  const start = async (/** @type {boolean} */ dry_run) => {
    const entries = Object.entries(filledIn(draft));
    const wrong = entries.find(([, text]) => !isCount(text));
    if (wrong) throw new Error(`“${wrong[1]}” is no whole number from 1 to 999,999,999`);
    const { limit, ...options } = Object.fromEntries(entries.map(([name, text]) => [name, +text]));
    const request = { select: question.agreed(limit), options: { ...options, dry_run } };
    started = await alone(() => steer("POST", "dead/replay", request));
    question.isAnswered = !dry_run;
    hasReplayed ||= !dry_run;
    return "";
  };
  const option = (/** @type {string} */ label, /** @type {string} */ name, /** @type {string} */ placeholder) =>
    field(label, draft, name, { placeholder, inputmode: "numeric" });

  await showDialog((close) => {
    const latest = service.status?.replay ?? service.lostReplay;
    if (latest && latest.id === started?.id) started = latest;
    const isRunning = service.status?.replay?.is_done === false;
    const off = !question.isOpen || isRunning;
    const amount = question.amount(isCount(draft.limit ?? "") ? Number(draft.limit) : undefined);
    const goOn = (/** @type {Selection} */ rest) => {
      started = undefined;
      question.count(rest);
    };
    const shown = isRunning ? latest : started;
    return [
      `Replay ${amount}?`,
      question.target(),
      h(
        "p.dim",
        {},
        "Each goes to its handler again, and is removed once that acknowledges it. A dry run only decodes.",
      ),
      form(
        option("Letters a second", "rate", "the mount's limit"),
        option("Attempts each", "attempts", "the mount's, or 1"),
        option("Stop after failures", "max_failures", `${service.status?.default_max_failures}`),
        option("Only the first", "limit", "all"),
      ),
      h(
        "div.buttons",
        {},
        button(started ? "Close" : "Cancel", close, { autofocus: true }),
        button("Dry run", () => question.action.run("Starting a dry run", () => start(true)), { off }),
        button(`Replay ${amount}`, () => question.action.run("Starting", () => start(false)), {
          class: "primary",
          off,
        }),
      ),
      question.action.view(),
      shown && progress(shown, goOn),
    ];
  });
  return hasReplayed;
}

/** @param {string} text */
const isCount = (text) => /^[1-9]\d{0,8}$/.test(text.trim());

/** The service's latest replay, whoever started it. */
export function latestReplay() {
  const replay = service.status?.replay ?? service.lostReplay;
  return replay && progress(replay, askToReplay);
}

/** @param {Replay} replay */
function summary({ dry_run, total, succeeded, failed, is_done }) {
  if (total === null) return is_done ? "No letter was run" : "Counting its letters";
  const results = dry_run
    ? `${number(succeeded)} can be decoded, ${number(failed)} cannot; none was replayed`
    : `${number(succeeded)} replayed, ${number(failed)} failed again`;
  return `${number(succeeded + failed)} of ${number(total)}: ${results}`;
}

/** @param {Replay} replay */
function state({ id, is_done, stopped }) {
  if (is_done) return stopped ? `Stopped early: ${stopped}` : "Done";
  if (id !== service.status?.replay?.id) {
    return "That was the last seen of it, as after a restart. Letters that were not handled stay stored";
  }
  return isStale() ? `That was ${ago(service.askedAt)}; whether it still runs is not known` : "Running";
}

/**
 * @param {Replay} replay
 * @param {(rest: Selection) => unknown} goOn
 */
function progress(replay, goOn) {
  const { id, select, total, succeeded, failed, failures, continue_after } = replay;
  const canStop = !replay.is_done && id === service.status?.replay?.id && !isStale();
  const stop = () => steer("DELETE", `dead/replay?id=${id}`).then(() => "");
  const kind = replay.dry_run ? "Dry run" : "Replay";
  return h(
    "div.replay",
    { key: id, tabindex: -1 },
    h("p", {}, h("b", {}, `${kind} of ${clock(replay.started)}: `), describe(select)),
    h("progress", { max: total || 1, value: succeeded + failed, "aria-label": kind }),
    h("p", { role: "status" }, `${summary(replay)}. ${state(replay)}.`),
    canStop && button("Stop", () => stopping.run("Stopping", stop), { off: stopping.isBusy }),
    !replay.is_done && stopping.view(),
    continue_after &&
      button("Go on behind the failures…", () => goOn({ ...select, after: continue_after, limit: null })),
    h("ul.bad", {}, ...failures.map(([letter, error]) => h("li", {}, `${letter}: ${error}`))),
    failed > failures.length && h("p.dim", {}, `And ${number(failed - failures.length)} more.`),
  );
}
