// The latest attempts. The proxy does the filtering, since it has more than is shown.

import { bind, current } from "./address.js";
import { get } from "./api.js";
import { ATTEMPT } from "./columns.js";
import { byId, setText, showList } from "./dom.js";
import { poll } from "./poll.js";
import { rowOf, startTable } from "./table.js";

const SHOWN = 100;

export function watchDecisions() {
  const [panel, rows] = [byId("decisions"), startTable(byId("decision-table"), ATTEMPT, "decision-rows")];
  const controls = [bind(byId("decision-search"), "q"), bind(byId("verdict"), "verdict")];
  const [search, verdict] = controls;
  const load = () => get("activity", { q: search.value, verdict: verdict.value, team: current().query.team, limit: SHOWN });
  const refresh = poll({ load, show, panel, controls });
  let paused = false;

  function show({ records }) {
    if (paused) return;
    const narrowed = search.value || verdict.value || current().query.team;
    const none = narrowed ? "None match" : "None in the last 24 hours. Set HTTPS_PROXY to this proxy and send a request";
    setText(byId("decisions-note"), records.length ? `The latest ${records.length}` : none);
    showList(rows, records, (record) => `${record.seq} ${record.time} ${record.records.length}`, (record) => rowOf(ATTEMPT, record));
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
  addEventListener("hashchange", () => pause(false));
  panel.hidden = false;
}
