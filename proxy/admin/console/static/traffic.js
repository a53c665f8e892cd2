// The live chart: attempts over time, stacked by verdict.

import { bind, current } from "./address.js";
import { get } from "./api.js";
import { showChart, showTotals, sum } from "./chart.js";
import { byId, setText } from "./dom.js";
import { number, replicaWarning } from "./format.js";
import { poll } from "./poll.js";

const LABELS = { allow: "Allowed", deny: "Refused", would_deny: "Would refuse", ask: "Waiting" };
const SERIES = Object.entries(LABELS).map(([field, label]) => ({ field, label, tone: field }));

export function watchTraffic() {
  const [panel, span] = [byId("traffic"), bind(byId("span"), "span")];
  poll({ load: () => get("traffic", { span: span.value, team: current().query.team }), show, panel, controls: [span] });
  panel.hidden = false;
}

function show({ step, bars, open_connections, covers }) {
  const totals = SERIES.map(({ field, label }) => [label, number(sum(bars.map((bar) => bar[field]))), field]);
  showTotals(byId("totals"), [...totals, ["Open now", number(open_connections)]]);
  showChart(byId("chart"), { title: "Attempts", series: SERIES, bars, step });
  setText(byId("replica"), replicaWarning(covers));
}
