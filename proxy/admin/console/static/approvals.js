// The requests that wait for a person, and the buttons that answer them.

import { get, post } from "./api.js";
import { byId, element, setText, showList } from "./dom.js";
import { joined, number, plural, relative, target } from "./format.js";
import { poll } from "./poll.js";

const SHOWN = 50;
const SETTLE_MS = 600;
const ANSWERS = [
  { label: "Approve once", done: "Approved once", action: "approve", style: "primary" },
  { label: "Approve for 1 hour", done: "Approved for 1 hour", action: "approve", body: { seconds: 3600 } },
  { label: "Deny", done: "Denied", action: "deny", style: "deny" },
];
const places = new WeakMap();

export function watchApprovals({ mayAnswer }) {
  const refresh = poll({ load: () => get("approvals"), show });
  byId("approvals").hidden = false;

  function show({ approvals }) {
    const count = approvals.length;
    const note = joined(
      count ? plural(count, "request") : "Nothing is waiting",
      count > SHOWN && `the oldest ${SHOWN} are shown`,
      count && !mayAnswer && "this token may not answer",
    );
    setText(byId("approvals-note"), note);
    document.title = count ? `(${number(count)}) egressgate` : "egressgate";
    showList(byId("approval-list"), approvals.slice(0, SHOWN), (entry) => entry.id, create, update);
    for (const row of byId("approval-list").children) holdIfMoved(row);
  }

  function create(entry) {
    const id = `approval-${entry.id}`;
    const button = (choice) =>
      element("button", { class: choice.style, "aria-describedby": id, click: (event) => answer(event, entry, choice) }, choice.label);
    return element("li", {},
      element("div", { id },
        element("strong", {}, entry.agent), " asks for ", element("code", {}, request(entry)),
        entry.overrides && element("p", { class: "deny" }, `Its method or path may be replaced by: ${entry.overrides.join(", ")}`),
        entry.operation && element("p", {}, element("code", {}, entry.operation)),
        ...(entry.arguments ?? []).map((call) => element("pre", { class: "arguments", tabindex: 0 }, `${call.tool}(${call.json})`)),
        element("p", { class: "quiet" }),
      ),
      ...(mayAnswer ? ANSWERS.map(button) : []),
    );
  }

  async function answer(event, entry, { action, body, done }) {
    if (event.currentTarget.ariaDisabled === "true") return;
    byId("approvals-title").focus(); // Not the next request's button, which a repeated key would press.
    try {
      await post(`approvals/${entry.id}/${action}`, body);
      setText(byId("answered"), `${done}: ${target(entry)} for ${entry.agent}.`);
    } catch (error) {
      setText(byId("answered"), error.message);
    }
    refresh();
  }
}

const request = (entry) => (entry.method ? `${entry.method} ${target(entry)}${entry.path}` : target(entry));

function update(row, entry) {
  setText(row.querySelector(".quiet"), joined(
    entry.principal && `for ${entry.principal}`,
    `from ${entry.container ?? entry.client}`,
    entry.purpose ?? entry.rule ?? "no rule",
    plural(entry.attempts, "attempt"),
    `times out ${relative(entry.expires)}`,
  ));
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
