/** The page's outline, signing in, and the timers that keep it fresh. */

import { forgetToken, hasToken, useToken } from "./api.js";
import { attention, crashes } from "./attention.js";
import { Action, button, field, form } from "./controls.js";
import { keepCounted } from "./counts.js";
import { h, render, showPage } from "./dom.js";
import { deadLetters } from "./groups.js";
import { isStale, refresh, service } from "./service.js";
import { subscriptions } from "./subscriptions.js";
import { ago, clock } from "./words.js";

const signingIn = new Action();
const draft = { token: "" };

function signIn() {
  const submit = async () => {
    useToken(draft.token);
    await refresh();
    if (service.wantsToken) throw new Error("that token is wrong");
    draft.token = "";
    return "";
  };
  return h(
    "main.panel.sign-in",
    { key: "sign-in" },
    form(
      field("Admin token", draft, "token", { type: "password", autofocus: true }),
      button("Sign in", () => signingIn.run("Signing in", submit), { type: "submit" }),
    ),
    signingIn.view(),
  );
}

function signOut() {
  forgetToken();
  location.reload();
}

function overall() {
  const { status } = service;
  if (!status || isStale()) return "unknown";
  if (!status.healthy) return status.ready ? "degraded" : "unready";
  const paused = status.subscriptions.filter((it) => it.paused).length;
  return paused ? `${paused} paused` : "healthy";
}

function freshness() {
  const { status, error, askedAt, isReplaced } = service;
  if (!status) return h("p.bad", { role: "alert" }, error && `No status yet: ${error}`);
  if (isStale()) return h("p.bad", { role: "alert" }, `Out of date, from ${ago(askedAt)}: ${error || "no answer yet"}`);
  const { host, id, since } = status.replica;
  const replica = `Replica ${host ?? id}, up since ${clock(since)}`;
  return h("p.dim", {}, isReplaced ? `${replica}. Another process answered before.` : replica);
}

function page() {
  const { status, wantsToken } = service;
  if (wantsToken) return [h("header", {}, h("h1", {}, "Callboard")), signIn()];
  document.title = status ? `${status.app}: ${overall()} · Callboard` : "Callboard";
  return [
    h(
      "header",
      {},
      h("h1", {}, status?.app ?? "Callboard"),
      h("span.dim", {}, status?.version),
      h(`span.badge.${overall().split(" ").pop()}`, { id: "overall" }, overall()),
      freshness(),
      hasToken() && button("Sign out", signOut),
    ),
    status &&
      h(
        isStale() ? "main.stale" : "main",
        {},
        attention(status),
        subscriptions(status),
        deadLetters(),
        crashes(status),
      ),
  ];
}

async function poll() {
  if (!service.wantsToken) await refresh();
  if (!isStale() && !document.hidden) keepCounted();
  setTimeout(poll, 1000);
}

showPage(page);
poll();
// Ages go on while no answer comes.
setInterval(render, 1000);
// A hidden tab's timers are slowed down.
document.addEventListener("visibilitychange", refresh);
