// The columns that several tables share, and those that draw an audit record.

import { badge, dotted, element, quiet } from "./dom.js";
import { joined, number, reason, size } from "./format.js";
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

// The record that ends a connection or a request repeats the bytes of those before it, so a reader must not add them up.
function moved({ bytes_up, bytes_down, reported_up, reported_down }) {
  if (bytes_up == null) return null;
  return `${size(bytes_up)} sent, ${size(bytes_down)} received${reported_up || reported_down ? " in total, with earlier records" : ""}`;
}

function outcome(record) {
  const { action, actor, status, credential, redacted } = record;
  return [
    element("span", { title: record.detail }, joined(action, actor && `by ${actor}`, reason(record), status)),
    below(moved(record), credential && `credential ${credential}`, redacted && `redacted ${redacted}`),
  ];
}

export const RECORD = [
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
];
