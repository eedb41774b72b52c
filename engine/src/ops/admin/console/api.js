/** The admin endpoint, and the shapes of its answers. */

/**
 * @typedef {object} Subscription
 * @property {string} name
 * @property {string} source
 * @property {string} status
 * @property {string[]} causes
 * @property {string[]} advice
 * @property {string | null} news
 * @property {boolean} paused
 * @property {number} workers
 * @property {number} running
 * @property {number} queued
 * @property {number} parked
 * @property {number} pending_retries
 * @property {number | null} backlog
 * @property {number | null} oldest_call_seconds
 * @property {string | null} oldest_call_message
 * @property {Record<"acked" | "retried" | "dead_lettered" | "dropped" | "crashes" | "restarts", number>} counts
 * @property {{count: number, seconds: number}} handler_time
 *
 * @typedef {object} Status
 * @property {string} app
 * @property {string} version
 * @property {boolean} ready
 * @property {boolean} healthy
 * @property {Subscription[]} subscriptions
 * @property {{time: string, subscription: string, cause: string, message: string | null}[]} crashes
 *
 * @typedef {object} Letter
 * @property {string} id
 * @property {string} subject
 * @property {string} cause
 * @property {string} error
 * @property {string} time
 * @property {number} attempts
 * @property {[string, string][]} [headers]
 * @property {string} [payload]
 * @property {string} [payload_base64]
 *
 * @typedef {object} Report
 * @property {number} succeeded
 * @property {number} failed
 * @property {[string, string][]} failures
 * @property {string | null} stopped
 * @property {boolean} is_done
 */

export class Unauthorized extends Error {}

/** @param {string} token Kept until the tab closes. */
export function useToken(token) {
  sessionStorage.setItem("callboard-token", token.replace(/[^!-~]/g, ""));
}

/**
 * @template T
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<T>}
 */
export async function call(method, path, body) {
  const token = sessionStorage.getItem("callboard-token");
  const headers = new Headers({ "content-type": "application/json" });
  if (token) headers.set("authorization", `Bearer ${token}`);
  const response = await fetch(path, { method, headers, body: body && JSON.stringify(body) });
  if (response.ok) return response.json();
  const isJson = response.headers.get("content-type") === "application/json";
  const error = isJson ? (await response.json()).error : await response.text();
  throw response.status === 401 ? new Unauthorized(error) : new Error(error);
}
