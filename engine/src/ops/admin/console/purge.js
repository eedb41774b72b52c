/** Deleting letters for good. */

/** @import { Selection } from "./api.js" */
import { change } from "./api.js";
import { button } from "./controls.js";
import { alone, recount } from "./counts.js";
import { h, showDialog } from "./dom.js";
import { Question } from "./question.js";
import { letters } from "./words.js";

/**
 * @param {Selection} select
 * @returns {Promise<boolean>} Whether the operator said yes.
 */
export async function askToPurge(select) {
  const question = new Question(select);
  const purge = async () => {
    question.isAnswered = true;
    /** @type {{purged: number}} */
    const { purged } = await alone(() => change("POST", "dead/purge", { select: question.agreed() })).finally(recount);
    return `Deleted ${letters(purged)}`;
  };
  await showDialog((close) => [
    `Delete ${question.amount()} for good?`,
    question.target(),
    h(
      "div.buttons",
      {},
      button(question.isAnswered ? "Close" : "Cancel", close, { autofocus: true }),
      button(`Delete ${question.amount()}`, () => question.action.run("Deleting", purge), {
        class: "danger",
        off: !question.isOpen,
      }),
    ),
    question.action.view(),
  ]);
  return question.isAnswered;
}
