// What a search adds up to: the totals, the timeline, and the tables of who went where and what they did.

import { haltAgentButton, haltHostButton } from "./actions.js";
import { changed } from "./address.js";
import { showChart, showTotals } from "./chart.js";
import { AGENT, DESTINATION, PRINCIPAL, RULE, TEAM } from "./columns.js";
import { badge, byId, code, element, quiet, setText } from "./dom.js";
import { number, size, stamp } from "./format.js";
import { timeOf } from "./links.js";
import { bytesColumn, countColumn, showTable } from "./table.js";
import { mayAtAll } from "./viewer.js";

export const TOP = 100;
const SHOWN_AT_FIRST = 5;
const expanded = new Set();
const ATTEMPTS = [{ field: "passed", label: "Passed", tone: "allow" }, { field: "refused", label: "Refused", tone: "deny" }];
const SENT = [{ field: "bytes_up", label: "Sent", tone: "sent" }];
const USE = [countColumn("Passed", "passed"), countColumn("Refused", "refused"), bytesColumn("Sent", "bytes_up"), bytesColumn("Received", "bytes_down")];

const named = (title) => ({ title, style: "main", cell: ({ operation }) => code(operation.replace(/^(?!delete:)\w+:/, "")) });
const WHERE = { ...DESTINATION, style: undefined };
const TIMES = countColumn("Times", "passed");
const DEEDS = {
  pushes: [named("Ref"), { title: "Repository", cell: ({ repository }) => code(repository) }, WHERE, TIMES],
  pull_requests: [named("Mutation"), WHERE, TIMES],
  mutations: [named("Mutation"), WHERE, TIMES],
  tools: [named("Tool"), WHERE, TIMES],
  models: [named("Model"), WHERE, countColumn("Calls", "passed"), countColumn("Tokens", "tokens")],
  packages: [named("Release"), WHERE, countColumn("Downloads", "passed")],
};

const refusal = ({ verdict, reason }) => (verdict === "would_deny" ? [badge(verdict), " ", quiet(reason)] : badge("deny", reason));

// On the page of one `agent`, the columns and the table that would only repeat its name are left out.
export function showSummary(summary, agent) {
  showTimeline(summary);
  const who = agent ? [] : [AGENT, TEAM];
  const acting = (cell) => (mayAtAll("halt") ? [{ title: "Actions", style: "actions", cell }] : []);
  const tables = {
    uploaders: [
      [...who, PRINCIPAL, DESTINATION, RULE, bytesColumn("Sent", "bytes_up"), ...acting((row) => [!agent && haltAgentButton(row.agent), haltHostButton(row.host, row.agent)])],
      "Nothing was sent.",
    ],
    new_destinations: [
      [DESTINATION, ...who.slice(0, 1), { title: "First seen", cell: (row) => timeOf(row.first_seen) }],
      "No agent reached a destination for the first time.",
    ],
    refusals: [
      [DESTINATION, { title: "Reason", cell: refusal }, RULE, countColumn("Count", "count")],
      "Nothing was refused.",
    ],
    destinations: [[DESTINATION, RULE, ...USE, ...acting((row) => row.passed + row.bytes_up > 0 && haltHostButton(row.host, agent))], "There was no traffic."],
    agents: [[{ ...AGENT, style: "main name" }, TEAM, ...USE], "No agent was active."],
    credentials: [
      [{ title: "Credential", cell: (row) => code(row.credential) }, DESTINATION, countColumn("Requests", "count")],
      "The proxy added no credential.",
    ],
  };
  for (const [name, [columns, none]] of Object.entries(tables)) showRanking(byId(name), columns, summary[name], none);
  for (const [kind, columns] of Object.entries(DEEDS)) {
    const rows = (summary.operations ?? []).filter((row) => row.kind === kind);
    showRanking(byId(kind), columns, rows, "");
    byId(kind).hidden = !rows.length;
  }
  setText(byId("uploaders-title"), agent ? "Top uploads" : "Top uploaders");
  byId("agents").hidden = Boolean(agent);
}

// A ranking shows its first rows, until its button asks for the rest.
function showRanking(section, columns, rows, none) {
  const [bar, table] = section.children;
  const more = rows.length > SHOWN_AT_FIRST && element("button", { "aria-describedby": `${section.id}-title`, click: toggle });

  function toggle() {
    if (!expanded.delete(section)) expanded.add(section);
    draw();
  }

  function draw() {
    const isExpanded = expanded.has(section);
    showTable(table, columns, isExpanded ? rows : rows.slice(0, SHOWN_AT_FIRST), none);
    setText(bar.querySelector(".quiet"), isExpanded && rows.length === TOP ? `The first ${TOP}. Narrow the search to see others` : "");
    if (more) setText(more, isExpanded ? "Show fewer" : rows.length === TOP ? "Show more" : `Show all ${rows.length}`);
  }

  bar.querySelector("button")?.remove();
  if (more) bar.append(more);
  draw();
}

function showTimeline({ totals, timeline: { step, bars } }) {
  const zoom = ({ time }) => changed({ since: stamp(time), until: stamp(new Date(time).getTime() + step * 1000), cursor: null });
  showTotals(byId("history-totals"), [
    ...ATTEMPTS.map(({ field, label, tone }) => [label, number(totals[field]), tone]),
    ["Sent", size(totals.bytes_up), "sent"],
    ["Received", size(totals.bytes_down)],
  ]);
  showChart(byId("attempts-chart"), { title: "Attempts", series: ATTEMPTS, bars, step, zoom });
  showChart(byId("sent-chart"), { title: "Bytes sent", series: SENT, bars, step, zoom, format: size });
}
