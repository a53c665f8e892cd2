// The rules in force, with their use and expiry. The proxy searches and sorts, since there may be very many.

import { bind, current } from "./address.js";
import { get } from "./api.js";
import { TEAM } from "./columns.js";
import { badge, byId, dotted, element, quiet, setText, showList } from "./dom.js";
import { joined, number, plural, relative, stamp } from "./format.js";
import { hostLink, ruleLink } from "./links.js";
import { poll } from "./poll.js";
import { bytesColumn, countColumn, rowOf, startTable } from "./table.js";

const SHOWN = 100;
const SOON_MS = 14 * 86400 * 1000;
const COLUMNS = [
  { title: "Kind", style: "bare", cell: ({ kind }) => badge(kind) },
  { title: "Rule", style: "main", cell: describe },
  TEAM,
  { title: "Owner", cell: ({ owner }) => owner },
  { title: "Purpose", cell: ({ purpose }) => purpose },
  countColumn("Allowed", "allowed"),
  countColumn("Refused", "refused"),
  bytesColumn("Sent", "bytes_up"),
  bytesColumn("Received", "bytes_down"),
  { title: "Expires", style: "name", cell: expiry },
];

export function watchRules() {
  const [panel, rows] = [byId("rules"), startTable(byId("rule-table"), COLUMNS, "rule-rows")];
  const controls = [bind(byId("rule-search"), "rules"), bind(byId("order"), "order")];
  const [search, order] = controls;
  const load = () => get("rules", { q: search.value, order: order.value, team: current().query.team, limit: SHOWN });
  poll({ load, show, panel, seconds: 5, controls });
  panel.hidden = false;

  function show({ rules, matching }) {
    setText(byId("rules-note"), joined(
      (matching > rules.length ? `The first ${rules.length} of ` : "") + plural(matching, "rule"),
      `use ${current().query.team ? "by all agents " : ""}as far back as the log goes`,
      rules.some((rule) => rule.allowed === null) && "not shown for rules that other agents use too",
    ));
    const timed = rules.map((rule) => ({ ...rule, when: rule.expires && relative(rule.expires) }));
    showList(rows, timed, JSON.stringify, (rule) => rowOf(COLUMNS, rule));
  }
}

function describe(rule) {
  const { hosts, more_hosts, ports } = rule;
  const places = hosts.length > 1 || !rule.id.includes(rule.host) ? hosts.map((host) => hostLink({ host })) : [];
  const agents = rule.agents.slice(rule.team ? 1 : 0).map((patterns) => patterns.join(", ")).join(" and ");
  const terms = dotted(
    ...places,
    more_hosts && `${number(more_hosts)} more`,
    places.length && (ports ? `port ${ports.join(", ")}` : "any port"),
    agents && `for ${agents}`,
    ...rule.terms,
    rule.shares_id && "counted with the other rules of this id",
  );
  return [element("strong", { title: joined(rule.source, rule.content) }, ruleLink(rule.id)), element("div", { class: "quiet small" }, terms)];
}

function expiry({ expires, expired, when }) {
  if (!expires) return quiet("never");
  const isSoon = new Date(expires) - Date.now() < SOON_MS;
  return element("span", { title: stamp(expires) }, expired ? badge("deny", `expired ${when}`) : isSoon ? badge("would_deny", when) : when);
}
