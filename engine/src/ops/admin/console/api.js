/** The admin endpoint, and the shapes of its answers. */

/**
 * @typedef {{partition: number, owner: string | null, lag: number | null, is_here?: boolean}} Partition
 *
 * @typedef {object} Subscription
 * @property {string} name
 * @property {string} source
 * @property {string} status
 * @property {string[]} causes
 * @property {string[]} advice For each cause, and then for a pause.
 * @property {string | null} news
 * @property {number | null} catch_up_seconds
 * @property {boolean} paused
 * @property {number} workers
 * @property {number | null} mailbox
 * @property {string | null} rate
 * @property {number} running
 * @property {number} queued
 * @property {number} parked
 * @property {number} pending_retries
 * @property {number | null} backlog
 * @property {Partition[]} partitions
 * @property {number | null} oldest_call_seconds
 * @property {string | null} oldest_call_message
 * @property {Record<"acked" | "retried" | "dead_lettered" | "dropped" | "crashes" | "restarts", number>} counts
 * @property {{count: number, seconds: number}} handler_time
 *
 * @typedef {{id: string, host: string | null, pid: number, version: string, since: string}} Replica
 * @typedef {Replica & {status: string, trouble: boolean, heard_seconds_ago: number, lacks_overrides: boolean,
 *   omitted_subscriptions: number, troubled_tasks: string[], partitions: Record<string, number[]>}} Peer
 * @typedef {Pick<Subscription, "workers" | "mailbox" | "rate">} Limits
 * @typedef {{setting: string, text: string, since: string}} Override
 *
 * @typedef {object} Totals One subscription in all the replicas that answer.
 * @property {string} name
 * @property {string} status The worst.
 * @property {number} paused In how many.
 * @property {number} workers
 * @property {number} running
 * @property {number} queued
 * @property {Record<"acked" | "retried" | "dead_lettered" | "dropped", number>} counts
 * @property {{cause: string, advice: string, replicas: string[]}[]} causes
 * @property {(Limits & {id: string, status: string, paused: boolean})[]} replicas
 * @property {Override[]} overrides
 *
 * @typedef {object} Fleet
 * @property {boolean} healthy
 * @property {boolean} stale Whether the replica that answers has lost touch with the others.
 * @property {number} age_seconds
 * @property {string | null} error
 * @property {Peer[]} replicas
 * @property {Totals[]} subscriptions
 * @property {string[]} [unconfirmed] After a change, the replicas that have yet to follow it.
 *
 * @typedef {object} Status
 * @property {string} app
 * @property {string} version
 * @property {string} time
 * @property {Replica} replica
 * @property {Fleet | null} fleet
 * @property {boolean} ready
 * @property {boolean} healthy
 * @property {Subscription[]} subscriptions
 * @property {{name: string, ready: boolean, causes: string[]}[]} tasks
 * @property {{time: string, subscription: string, cause: string, message: string | null}[]} crashes
 * @property {string[]} with_entities
 * @property {Replay | null} replay
 * @property {string[]} letter_causes
 * @property {number} default_max_failures
 *
 * @typedef {"subscription" | "cause" | "error" | "since" | "until" | "id" | "after" | "limit"} Criterion
 * @typedef {Partial<Record<Criterion, string | null>>} Selection
 * @typedef {{subscription: string, cause: string, error: string, count: number, newest: string}} Group
 *
 * @typedef {object} Groups
 * @property {Selection} select What was counted, with times that no longer move.
 * @property {number} total
 * @property {Group[]} groups
 * @property {{subscription: string, error: string}[]} unread
 *
 * @typedef {object} Letter
 * @property {string} id
 * @property {string} subject
 * @property {string} error
 * @property {string} time
 * @property {[string, string][]} [headers]
 * @property {string} [payload]
 * @property {string} [payload_base64]
 *
 * @typedef {object} Replay
 * @property {string} id
 * @property {string} started
 * @property {Selection} select
 * @property {boolean} dry_run
 * @property {number | null} total
 * @property {number} succeeded
 * @property {number} failed
 * @property {[string, string][]} failures
 * @property {string | null} stopped
 * @property {string | null} continue_after
 * @property {boolean} is_done
 */

const TOKEN = "callboard-token";
/** How long after the click a change may still take effect. */
const DEADLINE_SECONDS = 5;

export class Unauthorized extends Error {}

/** The replica that answered last, and how far its clock is ahead of `performance.now()`. */
let target = { id: "", offset: 0 };
let contact = new AbortController();

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

/** @param {string} token Kept until the tab closes. */
export const useToken = (token) => sessionStorage.setItem(TOKEN, token.replace(/[^!-~]/g, ""));

export const forgetToken = () => sessionStorage.removeItem(TOKEN);

/** @param {Status} status Changes are for its replica alone. */
export function aimAt({ replica, time }) {
  target = { id: replica.id, offset: Date.parse(time) - performance.now() };
}

/** Ends the requests under way. They have no time limit of their own, since reading letters can take minutes. */
export function abandonRequests() {
  contact.abort();
  contact = new AbortController();
}

/**
 * @template T
 * @param {string} path
 * @param {Record<string, string | null>} query
 * @param {AbortSignal} [signal]
 * @returns {Promise<T>}
 */
export function read(path, query = {}, signal = contact.signal) {
  const request = { signal: AbortSignal.any([signal, contact.signal]) };
  const pairs = Object.entries(query).flatMap(([name, value]) => (value === null ? [] : [[name, value]]));
  return send(`${path}?${new URLSearchParams(pairs)}`, request, "the service does not answer");
}

/**
 * @template T
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<T>}
 */
export function change(method, path, body) {
  const deadline = new Date(performance.now() + target.offset + DEADLINE_SECONDS * 1000);
  const headers = {
    "content-type": "application/json",
    "callboard-replica": target.id,
    "callboard-deadline": deadline.toISOString(),
  };
  const silence = `no answer; unless this began within ${DEADLINE_SECONDS} s, it never will`;
  return send(path, { method, headers, body: body && JSON.stringify(body), signal: contact.signal }, silence);
}

/**
 * @param {string} path
 * @param {RequestInit} request
 * @param {string} silence The error if no whole answer comes.
 */
async function send(path, request, silence) {
  const headers = new Headers(request.headers);
  if (hasToken()) headers.set("authorization", `Bearer ${sessionStorage.getItem(TOKEN)}`);
  const fail = () => Promise.reject(new Error(silence));
  const response = await fetch(path, { ...request, headers }).catch(fail);
  const isJson = response.headers.get("content-type") === "application/json";
  const answer = isJson ? await response.json().catch(fail) : undefined;
  if (response.ok && isJson) return answer;
  const error = answer?.error ?? `the answer was ${response.status} ${response.statusText}`;
  throw response.status === 401 ? new Unauthorized(error) : new Error(error);
}
