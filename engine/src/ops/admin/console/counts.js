/** How many letters there are. Counting reads them all, so it is repeated unasked only while that is quick. */

/** @import { Groups, Selection } from "./api.js" */
import { read } from "./api.js";
import { render } from "./dom.js";
import { service } from "./service.js";
import { explain } from "./words.js";

const QUICK_MS = 1000;
const REPEAT_MS = 10_000;
const RETRY_MS = 2000;

export const counts = {
  /** @type {Selection} */
  select: {},
  /** @type {Groups | undefined} */
  answer: undefined,
  /** When that was asked for. */
  askedAt: 0,
  /** Why there is no newer one. */
  error: "",
  /** @type {AbortController | undefined} */
  counting: undefined,
};

let dueAt = 0;
/** The `era()` of the last count. */
let countedIn = "";
let requests = 0;

/** Changes when a count is known to be outdated: with the process, its readiness, and the end of a replay. */
function era() {
  const { replica, ready, replay } = service.status ?? {};
  return `${replica?.id} ${ready} ${replay?.is_done && replay.id}`;
}

export function keepCounted() {
  if (!counts.counting && !requests && (Date.now() >= dueAt || countedIn !== era())) recount();
}

export async function recount(select = counts.select) {
  counts.counting?.abort();
  if (select !== counts.select) Object.assign(counts, { select, answer: undefined, error: "" });
  const [counting, askedAt] = [new AbortController(), Date.now()];
  counts.counting = counting;
  countedIn = era();
  render();
  const result = await read("dead/groups", select, counting.signal).then(
    (answer) => ({ answer, askedAt, error: "" }),
    (error) => ({ error: explain(error) }),
  );
  if (counting.signal.aborted) return;
  Object.assign(counts, result, { counting: undefined });
  const took = Date.now() - askedAt;
  const hasFailed = counts.error || counts.answer?.unread.length;
  dueAt = Date.now() + (hasFailed ? Math.max(RETRY_MS, took) : took < QUICK_MS ? REPEAT_MS : Number.POSITIVE_INFINITY);
  render();
}

/**
 * Runs the operator's request with no count beside it, since a Pulsar topic's letters have one reader at a time.
 * @template T
 * @param {() => Promise<T>} request
 */
export async function alone(request) {
  if (counts.counting) dueAt = 0;
  counts.counting?.abort();
  counts.counting = undefined;
  requests += 1;
  try {
    return await request();
  } finally {
    requests -= 1;
  }
}
