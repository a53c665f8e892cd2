// An agent's taints, on its own page: when and why it got each.

import { ApiError, get, post } from "./api.js";
import { confirm } from "./confirm.js";
import { byId, element, fill } from "./dom.js";
import { timeOf } from "./links.js";
import { may } from "./viewer.js";

let wanted;

export async function showTaints(agent) {
  if (agent !== wanted) fill(byId("taints"));
  wanted = agent;
  try {
    const { taints } = agent ? await get("taints", { agent }) : { taints: [] };
    if (agent === wanted) fill(byId("taints"), taints.map(banner));
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    fill(byId("taints"), element("p", { class: "banner" }, `Its taints are not known. ${error.message}`));
  }
}

function banner({ agent, name, since, cause }) {
  const clear = () => confirm({
    title: "Clear a taint",
    verb: "Clear",
    question: () => `Clear the taint ${name} of ${agent}? It can then send out whatever it still holds. Its folders and its home stay tainted until their user runs "egressgate taint clear".`,
    act: async () => ({ ...(await post("taints/clear", { agent, taint: name })), done: `Cleared the taint ${name} of ${agent}.` }),
  });
  return element("div", { class: "banner halt" },
    element("p", {}, element("strong", {}, `Tainted: ${name}`), ", since ", timeOf(since), `, because ${cause}.`),
    may("clear", agent) && element("button", { "aria-label": `Clear the taint ${name}`, click: clear }, "Clear"),
  );
}
