// The columns that several tables share, and those that draw an attempt.

import { badge, dotted, element, fill, quiet } from "./dom.js";
import { joined, number, plural, reason, size } from "./format.js";
import { agentLink, hostLink, principalLink, ruleLink, teamLink, timeOf } from "./links.js";

export const AGENT = { title: "Agent", style: "name", cell: ({ agent }) => agentLink(agent) };
export const TEAM = { title: "Team", style: "name", cell: ({ team }) => teamLink(team) };
export const PRINCIPAL = { title: "For", cell: ({ principal }) => principalLink(principal) };
export const RULE = { title: "Rule", cell: ({ rule }) => ruleLink(rule) };
export const DESTINATION = { title: "Destination", style: "main", cell: hostLink };

const below = (...parts) => parts.some(Boolean) && element("div", { class: "quiet small" }, dotted(...parts));

function asked(record) {
  if (record.event === "taint") return joined(record.taint, record.folder ?? record.detail);
  if (record.event === "dns") return joined("DNS", record.type);
  return [record.method, record.path, record.secret_kind ?? record.operation].filter(Boolean).join(" ");
}

// An attempt's last record says how it ended, and has its totals.
const endOf = ({ records }) => records.findLast(({ event }) => event === "request" || event === "close") ?? {};

function outcome(row) {
  const end = row.verdict ? endOf(row) : row;
  const { status, bytes_up, bytes_down, tokens, redacted } = end;
  const ending = end.reason !== "done" && end.reason !== row.reason && end.reason;
  return [
    element("span", { title: row.detail }, joined(row.action, row.actor && `by ${row.actor}`, reason(row), ending, status)),
    below(
      bytes_up != null && `${size(bytes_up)} sent, ${size(bytes_down)} received`,
      tokens && plural(tokens, "token"),
      row.credential && `credential ${row.credential}`,
      redacted && `redacted ${redacted}`,
    ),
  ];
}

// A row opens to its records.
function recordsOf({ records }) {
  const whole = (record) => element("pre", {}, JSON.stringify(record, null, 2));
  const details = element("details", { toggle: () => fill(list, details.open && records.map(whole)) });
  const list = element("div", { class: "records" });
  return fill(details, element("summary", {}, plural(records.length, "record")), list);
}

export const ATTEMPT = [
  { title: "Time", style: "bare", cell: ({ time }) => timeOf(time) },
  {
    title: "Event",
    style: "bare name",
    cell: ({ verdict, event, count }) => [verdict ? badge(verdict) : badge("quiet", event), count > 1 && quiet(` ×${number(count)}`)],
  },
  {
    ...DESTINATION,
    cell: (record) => [hostLink(record) ?? (record.verdict && "(not named)"), below(asked(record))],
  },
  {
    title: "Agent",
    style: "line",
    cell: (record) => record.agent && [
      dotted(agentLink(record.agent), record.team && quiet(["team ", teamLink(record.team)])),
      below(principalLink(record.principal), record.container ?? record.client),
    ],
  },
  { title: "Outcome", style: "bare", cell: outcome },
  { ...RULE, style: "inline" },
  { title: "Records", style: "bare", cell: recordsOf },
];
