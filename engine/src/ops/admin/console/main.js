/** The page's outline, signing in, and the timers that keep it fresh. */

import { forgetToken, hasToken, useToken } from "./api.js";
import { attention, crashes } from "./attention.js";
import { Action, button, field, form } from "./controls.js";
import { keepCounted } from "./counts.js";
import { h, render, showPage } from "./dom.js";
import { deadLetters } from "./groups.js";
import { replicaList } from "./replicas.js";
import { isStale, refresh, service } from "./service.js";
import { subscriptions } from "./subscriptions.js";
import { ago, clock, nameOf } from "./words.js";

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
  if (status.fleet && !status.fleet.healthy) return "degraded";
  const all = [...status.subscriptions, ...(status.fleet?.subscriptions ?? [])];
  const paused = new Set(all.filter((it) => it.paused).map((it) => it.name)).size;
  return paused ? `${paused} paused` : "healthy";
}

function freshness() {
  const { status, error, askedAt, isReplaced } = service;
  if (!status) return h("p.bad", { role: "alert" }, error && `No status yet: ${error}`);
  if (isStale()) return h("p.bad", { role: "alert" }, `Out of date, from ${ago(askedAt)}: ${error || "no answer yet"}`);
  const replica = `Replica ${nameOf(status.replica)}, up since ${clock(status.replica.since)}`;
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
        status.fleet && replicaList(status, status.fleet),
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
