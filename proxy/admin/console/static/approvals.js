// The requests that wait for a person, and the buttons that answer them.

import { current } from "./address.js";
import { get, post } from "./api.js";
import { byId, code, dotted, element, setText, showList } from "./dom.js";
import { joined, number, plural, relative, target } from "./format.js";
import { agentLink, hostLink, principalLink, ruleLink, teamLink } from "./links.js";
import { poll } from "./poll.js";
import { may, mayAtAll } from "./viewer.js";

const SHOWN = 50;
const SETTLE_MS = 600;
const places = new WeakMap();

// Each answer says what it lets through. The narrow ones come first.
function answers({ scopes, method, arguments: calls }) {
  const forAnHour = (scope, label) =>
    scopes[scope] && { label, lets: scopes[scope], done: "Approved for 1 hour", action: "approve", body: { seconds: 3600, scope } };
  return [
    { label: "Approve once", lets: `only this one ${method ? "request" : "connection"}`, done: "Approved once", action: "approve", style: "primary" },
    forAnHour(scopes.path && !calls ? "path" : "request", "Approve this request for 1 hour"),
    forAnHour("destination", "Approve this host for 1 hour"),
    { label: "Deny", lets: "nothing goes through", done: "Denied", action: "deny", style: "deny" },
  ].filter(Boolean);
}

// `onCount` is told how many requests wait, whichever view is open.
export function watchApprovals(onCount) {
  const refresh = poll({ load: () => get("approvals"), show });
  byId("approvals").hidden = false;

  function show({ approvals }) {
    onCount(approvals.length);
    if (byId("live").hidden) return;
    const { team } = current().query;
    const listed = approvals.filter((entry) => !team || entry.team === team);
    const [count, others] = [listed.length, approvals.length - listed.length];
    setText(byId("approvals-note"), joined(
      count ? plural(count, "request") : "Nothing is waiting",
      count > SHOWN && `the oldest ${SHOWN} are shown`,
      others && `${number(others)} outside this team`,
      count && !mayAtAll("approve") && "this token may not answer",
    ));
    showList(byId("approval-list"), listed.slice(0, SHOWN), (entry) => entry.id, create, update);
    for (const row of byId("approval-list").children) holdIfMoved(row);
  }

  function create(entry) {
    const id = `approval-${entry.id}`;
    const button = (choice) =>
      element("button", { class: choice.style, "aria-describedby": id, click: (event) => answer(event, entry, choice) },
        element("strong", {}, choice.label), " ", element("span", { class: "small" }, choice.lets));
    const about = dotted(
      entry.team && ["team ", teamLink(entry.team)],
      entry.principal && ["for ", principalLink(entry.principal)],
      `from ${entry.container ?? entry.client}`,
      entry.rule ? ["rule ", ruleLink(entry.rule)] : "no rule",
      entry.purpose,
      element("span", { class: "progress" }),
    );
    return element("li", {},
      element("div", { id },
        element("strong", {}, agentLink(entry.agent)), " asks for ", entry.method && code(`${entry.method} `), hostLink(entry), code(entry.path),
        entry.overrides && element("p", { class: "deny" }, `Its method or path may be replaced by: ${entry.overrides.join(", ")}`),
        (entry.taints ?? []).map((taint) => element("p", { class: "deny" }, `This could carry private data out. The agent has the taint ${taint}.`)),
        entry.operation && element("p", {}, code(entry.operation)),
        (entry.arguments ?? []).map((call) => element("pre", { class: "arguments", tabindex: 0 }, `${call.tool}(${call.json})`)),
        element("p", { class: "quiet" }, about),
      ),
      may("approve", entry.agent) && element("div", { class: "answers" }, answers(entry).map(button)),
    );
  }

  async function answer(event, entry, { action, body, done, lets }) {
    if (event.currentTarget.ariaDisabled === "true") return;
    byId("approvals-title").focus(); // Not the next request's button, which a repeated key would press.
    try {
      await post(`approvals/${entry.id}/${action}`, body);
      setText(byId("answered"), `${done} for ${entry.agent}: ${body ? lets : target(entry)}`);
    } catch (error) {
      setText(byId("answered"), error.message);
    }
    refresh();
  }
}

function update(row, entry) {
  setText(row.querySelector(".progress"), joined(plural(entry.attempts, "attempt"), `times out ${relative(entry.expires)}`));
}

// A sandbox can time its requests, so a row that has just come under the pointer takes no click that was meant for another.
function holdIfMoved(row) {
  const before = places.get(row);
  if (before?.top === row.offsetTop) return;
  const hold = (held) => row.querySelectorAll("button").forEach((button) => (button.ariaDisabled = String(held)));
  clearTimeout(before?.timer);
  hold(true);
  places.set(row, { top: row.offsetTop, timer: setTimeout(hold, SETTLE_MS, false) });
}
