// The latest decisions. The proxy does the filtering, since it remembers more than is shown.

import { get } from "./api.js";
import { badge, byId, element, quiet, setText, showList } from "./dom.js";
import { clock, joined, number, reason, target } from "./format.js";
import { poll } from "./poll.js";

const SHOWN = 100;

export function watchDecisions() {
  const controls = [byId("decision-search"), byId("verdict")];
  const [search, verdict] = controls;
  const load = () => get("activity", { q: search.value, verdict: verdict.value, limit: SHOWN });
  const refresh = poll({ load, show, controls });
  let paused = false;

  function show({ records }) {
    if (paused) return;
    const none = search.value || verdict.value ? "None match" : "None yet. Set HTTPS_PROXY to this proxy and send a request";
    setText(byId("decisions-note"), records.length ? `The latest ${records.length}` : none);
    showList(byId("decision-rows"), records, (record) => `${record.seq} ${record.time}`, row);
  }

  function pause(wanted) {
    paused = wanted;
    setText(byId("pause"), paused ? "Resume" : "Pause");
    if (paused) setText(byId("decisions-note"), "Paused");
  }

  byId("pause").addEventListener("click", () => {
    pause(!paused);
    refresh();
  });
  for (const control of controls) control.addEventListener("input", () => pause(false));
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input")) return;
    event.preventDefault();
    search.focus();
  });
  byId("decisions").hidden = false;
}

function row(record) {
  const request = record.event === "dns" ? joined("DNS", record.type) : [record.method, record.path, record.secret_kind ?? record.operation].join(" ");
  return element("tr", {},
    element("td", {}, element("time", { datetime: record.time, title: record.time }, clock(record.time))),
    element("td", {}, badge(record.verdict), record.count > 1 && quiet(` ×${number(record.count)}`)),
    element("td", {}, element("code", {}, target(record) || "(not named)"), " ", quiet(request)),
    element("td", { title: record.principal }, record.agent, " ", quiet(record.container ?? record.client)),
    element("td", { title: record.detail }, reason(record)),
    element("td", { title: record.purpose }, record.rule),
  );
}
