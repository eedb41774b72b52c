/** Asks for the app's status once a second, and shows it. */

/** @import { Status } from "./api.js" */
import { call, Unauthorized, useToken } from "./api.js";
import { byId, clock, explain, fill, make, row, tell } from "./dom.js";
import { refreshLetters } from "./letters.js";
import { showTree } from "./tree.js";

const CRASHES = 5;

/** @param {Status} status */
function show(status) {
  document.title = `${status.app} · Callboard`;
  fill(byId("app"), status.app);
  fill(byId("version"), status.version);
  const overall = status.healthy ? "healthy" : status.ready ? "degraded" : "unready";
  byId("overall").className = `badge ${overall}`;
  fill(byId("overall"), overall);
  showTree(status.subscriptions);
  const crashes = status.crashes.slice(0, CRASHES).map(({ time, subscription, cause, message }) => {
    const story = make("span", "", cause, make("span", "dim", message ? ` (${message})` : ""));
    return row(2, clock(time), subscription, story);
  });
  fill(byId("crashes"), ...(crashes.length ? crashes : [row(0, make("span", "dim", "None."))]));
}

/** @param {boolean} hasJustTyped Whether a refusal is news to the operator. */
async function poll(hasJustTyped = false) {
  try {
    /** @type {Status} */
    const status = await call("GET", "status");
    if (byId("main").hidden) refreshLetters();
    byId("main").hidden = false;
    byId("login").hidden = true;
    tell("offline", "");
    show(status);
  } catch (error) {
    if (error instanceof Unauthorized) {
      byId("main").hidden = true;
      byId("login").hidden = false;
      tell("offline", hasJustTyped ? "That token is wrong." : "");
      return;
    }
    fill(byId("overall"));
    tell("offline", `The service does not answer, so this page is out of date: ${explain(error)}`);
  }
  setTimeout(poll, 1000);
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  byId("login").hidden = true;
  useToken(/** @type {HTMLInputElement} */ (byId("token")).value);
  poll(true);
};
poll();
