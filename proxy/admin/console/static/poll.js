// Keeping panels fresh, and saying when they are not. Each answer is a whole view, so a restart needs no catching up.

import { ApiError } from "./api.js";
import { byId, setText } from "./dom.js";

const RETRY_MS = 1000;
const TYPING_MS = 150;
const REST = 4; // After a slow answer, the proxy is left alone for this many times as long.
const failing = new Map();
const polls = new Set();

function report(panel, error) {
  const wasFailing = failing.size > 0;
  if (error) failing.set(panel, error.isAnswer ? error.message : "Disconnected, retrying");
  else failing.delete(panel);
  const connected = failing.size === 0;
  setText(byId("connection"), connected ? "Connected" : [...failing.values()][0]);
  byId("connection").className = `badge ${connected ? "allow" : "deny"}`;
  document.querySelector("main").classList.toggle("stale", !connected);
  if (wasFailing !== !connected) refreshAll();
}

export function refreshAll() {
  for (const refresh of polls) refresh();
}

// Show what `load` gives, again and again, and at once when one of `controls` changes. Returns a way to refresh now.
// Nothing is loaded while `panel` is hidden, so call `refreshAll` after showing it.
export function poll({ load, show, panel, seconds = 1, controls = [] }) {
  let timer;
  let turn = 0;

  function refresh(delay = 0) {
    const mine = ++turn;
    clearTimeout(timer);
    timer = setTimeout(() => run(mine), delay);
  }

  async function run(mine) {
    if (panel?.closest("[hidden]")) return failing.has(refresh) && report(refresh, false);
    const started = performance.now();
    const again = (delay) => refresh(Math.max(delay, REST * (performance.now() - started)));
    try {
      const answer = await load();
      if (mine !== turn) return; // A newer filter has overtaken it.
      again(seconds * 1000);
      report(refresh, false);
      show(answer);
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      if (mine !== turn) return;
      error.isAnswer ? again(RETRY_MS) : refresh(RETRY_MS);
      report(refresh, error);
    }
  }

  for (const control of controls) control.addEventListener("input", () => refresh(TYPING_MS));
  polls.add(refresh);
  refresh();
  return refresh;
}
