// The destinations that are refused most, each with why, and the command that would allow it.

import { current } from "./address.js";
import { get } from "./api.js";
import { copyable } from "./copy.js";
import { badge, byId, code, dotted, element, quiet, setText, showList, showOne } from "./dom.js";
import { number, reason, target } from "./format.js";
import { agentLink, hostLink, ruleLink, teamLink, timeOf } from "./links.js";
import { poll } from "./poll.js";

const SHOWN = 20;

export function watchRefused() {
  const panel = byId("refused");
  poll({ load: () => get("refused", { team: current().query.team, limit: SHOWN }), show, panel });
  panel.hidden = false;
}

function show({ refused }) {
  setText(byId("refused-note"), refused.length ? "In the last 24 hours" : "Nothing was refused in the last 24 hours");
  const keyOf = (entry) => JSON.stringify([target(entry), entry.verdict, entry.reason, entry.operation, entry.team]);
  showList(byId("refused-list"), refused, keyOf, create, update);
}

function create(entry) {
  const reasons = element("div", { class: "reasons", hidden: "" }, element("div", { class: "advice" }), element("div", { class: "last" }));
  const why = element("button", { class: "why", "aria-expanded": false, "aria-label": `Why ${target(entry)} is refused`, click: toggle }, "why?");

  function toggle() {
    reasons.hidden = !reasons.hidden;
    why.ariaExpanded = String(!reasons.hidden);
  }

  const what = element("span", { class: "what" }, dotted(hostLink(entry), code(entry.operation), entry.team && quiet(["team ", teamLink(entry.team)])));
  return element("li", {}, element("div", { class: "refusal" }, what, badge(entry.verdict), element("span", { class: "number" }), why), reasons);
}

function update(row, entry) {
  const { detail, now, command, team, file, rule, agent, last } = entry;
  const mark = row.querySelector(".badge");
  mark.className = `badge ${now?.verdict ?? entry.verdict}`;
  setText(mark, now ? `now ${now.reason}` : reason(entry));
  setText(row.querySelector(".number"), number(entry.count));
  showOne(row.querySelector(".advice"), { detail, now, command, team, file }, advice);
  showOne(row.querySelector(".last"), [last, agent, rule], () =>
    element("p", { class: "quiet" }, dotted(["Last at ", timeOf(last)], agentLink(agent), rule && ["rule ", ruleLink(rule)])));
}

function advice({ detail, now, command, team, file }) {
  if (now) return element("p", {}, `The policy has changed since. ${now.detail ?? `Rule ${now.rule} allows it.`}`);
  const needsGrant = command?.includes("--resolves-to") && [" The team's entry in the top-level policy must also grant that ", code("resolves_to"), "."];
  return element("div", {},
    element("p", {}, detail || "It came in a flood, which is recorded only as counts."),
    command && file && element("p", {}, `The file of team ${team} is `, code(file), ".", needsGrant),
    command && copyable(command, "Copy command"),
  );
}
