/** What is known of the service: its latest status, how old that is, and those of the last minute. */

/** @import { Replay, Status } from "./api.js" */
import { abandonRequests, aimAt, change, read, Unauthorized } from "./api.js";
import { closeDialogs, render } from "./dom.js";
import { explain } from "./words.js";

const STALE_MS = 3000;
const PATIENCE_MS = 6000;
export const HISTORY_MS = 60_000;

export const service = {
  /** @type {Status | undefined} */
  status: undefined,
  /** When that was asked for. */
  askedAt: 0,
  /** Why there is no newer one. */
  error: "",
  wantsToken: false,
  /** Whether another process answered before this one. */
  isReplaced: false,
  /** @type {Replay | undefined} One that such a process was running, as it was last seen. */
  lostReplay: undefined,
  /** @type {Status[]} About one a second, all of one process. */
  history: [],
};

export const isStale = () => Boolean(service.error) || Date.now() - service.askedAt > STALE_MS;

/** Whether what is known of the other replicas is out of date. */
export const isFleetStale = () => isStale() || Boolean(service.status?.fleet?.stale);

/** An answer that a later request has overtaken is dropped. */
let [asked, answered] = [0, 0];

export async function refresh() {
  const [turn, askedAt] = [++asked, Date.now()];
  try {
    /** @type {Status} */
    const status = await read("status", {}, AbortSignal.timeout(PATIENCE_MS));
    if (turn < answered) return;
    take(status);
    Object.assign(service, { askedAt, error: "", wantsToken: false });
  } catch (error) {
    if (turn < answered) return;
    Object.assign(service, { error: explain(error), wantsToken: error instanceof Unauthorized });
    abandonRequests();
    if (service.wantsToken) closeDialogs();
  }
  answered = turn;
  render();
}

/** @param {Status} status */
function take(status) {
  const before = service.status;
  if (before && before.replica.id !== status.replica.id) {
    Object.assign(service, { isReplaced: true, history: [] });
    if (before.replay && !before.replay.is_done) service.lostReplay = before.replay;
  }
  if (status.replay) service.lostReplay = undefined;
  const age = (/** @type {Status} */ { time }) => Date.parse(status.time) - Date.parse(time);
  service.history = service.history.filter((earlier) => age(earlier) <= HISTORY_MS);
  // Rates over a shorter time would jump.
  if (service.history.every((earlier) => age(earlier) > 900)) service.history.push(status);
  service.status = status;
  aimAt(status);
}

/**
 * Makes a change, and returns once the page shows the state after it.
 * @template T
 * @param {Parameters<typeof change>} request
 * @returns {Promise<T>}
 */
export async function steer(...request) {
  /** @type {T} */
  const answer = await change(...request);
  await refresh();
  return answer;
}
