/** What a replay and a purge have in common: the letters are counted first, and no others are agreed to. */

/** @import { Groups, Selection } from "./api.js" */
import { read } from "./api.js";
import { Action } from "./controls.js";
import { alone } from "./counts.js";
import { h } from "./dom.js";
import { isStale } from "./service.js";
import { describe, letters } from "./words.js";

export class Question {
  action = new Action();
  /** @type {Groups | undefined} */
  counted;
  /** Whether the operator has said yes, which they can do once for each count. */
  isAnswered = false;

  /** @param {Selection} select */
  constructor(select) {
    this.select = select;
    this.count(select);
  }

  /** @param {Selection} select */
  count(select) {
    Object.assign(this, { select, counted: undefined, isAnswered: false });
    return this.action.run("Counting", async () => {
      /** @type {Groups} */
      const counted = await alone(() => read("dead/groups", select));
      const [unread] = counted.unread;
      if (unread) throw new Error(`${unread.subscription}: ${unread.error}`);
      this.counted = counted;
      return counted.total ? "" : "There are no such letters any more";
    });
  }

  get isOpen() {
    return Boolean(this.counted?.total) && !this.isAnswered && !this.action.isBusy && !isStale();
  }

  /** As in "64 letters". */
  amount(most = Number.POSITIVE_INFINITY) {
    return this.counted ? letters(Math.min(most, this.counted.total)) : "letters";
  }

  /** The counted letters, and none that came later. */
  agreed(most = Number.POSITIVE_INFINITY) {
    return { ...this.counted?.select, limit: Math.min(most, this.counted?.total ?? 0) };
  }

  target() {
    return h("p.target", {}, describe(this.select));
  }
}
