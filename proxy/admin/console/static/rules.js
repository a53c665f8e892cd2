// The rules in force, with their use and expiry. The proxy searches and sorts, since there may be very many.

import { get } from "./api.js";
import { badge, byId, element, quiet, setText, showList } from "./dom.js";
import { joined, number, plural, relative, size } from "./format.js";
import { poll } from "./poll.js";

const SHOWN = 100;
const SOON_MS = 14 * 86400 * 1000;

export function watchRules() {
  const controls = [byId("rule-search"), byId("order")];
  const [search, order] = controls;
  poll({ load: () => get("rules", { q: search.value, order: order.value, limit: SHOWN }), show, seconds: 5, controls });
  byId("rules").hidden = false;
}

function show({ rules, matching }) {
  const shown = matching > rules.length ? `The first ${rules.length} of ` : "";
  setText(byId("rules-note"), joined(shown + plural(matching, "rule"), "use since the proxy started"));
  const timed = rules.map((rule) => ({ ...rule, when: rule.expires && relative(rule.expires) }));
  showList(byId("rule-rows"), timed, JSON.stringify, row);
}

function row(rule) {
  const ports = rule.ports?.join(",") ?? "*";
  const agents = rule.agents.map((patterns) => patterns.join(", ")).join(" and ");
  const terms = joined(!rule.id.includes(rule.host) && `${rule.host}:${ports}`, agents && `for ${agents}`, ...rule.terms);
  const amount = (value, format) => element("td", { class: "number" }, value ? format(value) : quiet("0"));
  return element("tr", {},
    element("td", {}, badge(rule.kind)),
    element("td", { title: joined(rule.source, rule.content) }, element("code", {}, rule.id), " ", quiet(terms)),
    element("td", {}, rule.purpose),
    amount(rule.allowed, number),
    amount(rule.refused, number),
    amount(rule.bytes_up, size),
    amount(rule.bytes_down, size),
    element("td", { title: rule.expires }, expiry(rule)),
  );
}

function expiry({ expires, expired, when }) {
  if (!expires) return quiet("never");
  if (expired) return badge("deny", `expired ${when}`);
  return new Date(expires) - Date.now() < SOON_MS ? badge("would_deny", when) : when;
}
