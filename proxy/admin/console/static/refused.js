// The destinations that are refused most, each with why, and the rule that would allow it.

import { get } from "./api.js";
import { badge, byId, element, setText, showList } from "./dom.js";
import { clock, joined, number, reason, target } from "./format.js";
import { poll } from "./poll.js";

const SHOWN = 20;
const COPIED_MS = 2000;

export function watchRefused() {
  poll({ load: () => get("refused", { limit: SHOWN }), show });
  byId("refused").hidden = false;
}

function show({ refused }) {
  setText(byId("refused-note"), refused.length ? "Since the proxy started" : "Nothing has been refused");
  showList(byId("refused-list"), refused, (entry) => `${target(entry)} ${entry.verdict} ${entry.reason} ${entry.operation}`, create, update);
}

function create(entry) {
  const summary = element("summary", {},
    element("code", {}, [target(entry), entry.operation].join(" ").trim()),
    badge(entry.verdict),
    element("span", { class: "number" }),
    element("span", { class: "why" }, "why?"),
  );
  const reasons = element("div", { class: "reasons" }, element("div", { class: "advice" }), element("p", { class: "quiet" }));
  return element("li", {}, element("details", {}, summary, reasons));
}

function update(row, entry) {
  const { detail, now, suggestion, rule } = entry;
  const mark = row.querySelector(".badge");
  mark.className = `badge ${now?.verdict ?? entry.verdict}`;
  setText(mark, now ? `now ${now.reason}` : reason(entry));
  setText(row.querySelector(".number"), number(entry.count));
  setText(row.querySelector(".quiet"), joined(`Last at ${clock(entry.last)}`, entry.agent, rule && `rule ${rule}`));
  showList(row.querySelector(".advice"), [{ detail, now, suggestion }], JSON.stringify, advice);
}

function advice({ detail, now, suggestion }) {
  if (now) return element("p", {}, `The policy has changed since. ${now.detail ?? `Rule ${now.rule} allows it.`}`);
  return element("div", {},
    element("p", {}, detail || "It came in a flood, which is recorded only as counts."),
    suggestion && copyable(`- ${suggestion}`),
  );
}

function copyable(text) {
  const code = element("code", {}, text);
  const button = element("button", { click: copy, "aria-live": "polite" }, "Copy rule");

  async function copy() {
    try {
      await navigator.clipboard.writeText(text);
      setText(button, "Copied");
    } catch {
      // Over plain HTTP, only a page on loopback has a clipboard.
      getSelection().selectAllChildren(code);
      setText(button, document.execCommand("copy") ? "Copied" : "Selected");
    }
    setTimeout(setText, COPIED_MS, button, "Copy rule");
  }

  return element("div", { class: "entry" }, code, button);
}
