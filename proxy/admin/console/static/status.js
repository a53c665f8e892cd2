// The policy in force, and whatever makes the proxy behave otherwise than its files suggest.

import { liftButton } from "./actions.js";
import { get } from "./api.js";
import { copyable } from "./copy.js";
import { byId, element, setText, showList } from "./dom.js";
import { joined, plural } from "./format.js";
import { agentLink, hostLink, teamLink, timeOf } from "./links.js";
import { poll } from "./poll.js";
import { mayAtAll } from "./viewer.js";

// `onTeams` is given the policy's teams each time that they are read.
export function watchStatus(onTeams) {
  const load = () => Promise.all([get("policy"), mayAtAll("read") || mayAtAll("halt") ? get("halts") : { halts: [] }]);
  poll({ load, show, seconds: 2 });

  function show([policy, { halts }]) {
    const reporting = policy.teams.filter((team) => team.mode === "report").length;
    setText(byId("policy"), joined(
      `Policy ${policy.digest}`,
      policy.mode,
      policy.identity === "required" && "identity required",
      plural(policy.allows, "allow rule"),
      plural(policy.denies, "deny rule"),
      reporting && `${plural(reporting, "team")} in report mode`,
    ));
    const notices = [
      policy.reload_error && { text: `The policy on disk is rejected, so an older one holds.\n${policy.reload_error}` },
      policy.advisories_error && { text: `A list of advisories cannot be read.\n${policy.advisories_error}` },
      ...policy.teams.filter((team) => team.problem).map(({ name, problem }) => ({ team: name, text: ` has a file that does not load.\n${problem}` })),
      policy.mode === "report" && { text: "Report mode: names that no rule mentions are let through, as would_deny." },
    ];
    showList(byId("warnings"), [...halts, ...notices.filter(Boolean)], JSON.stringify, (item) => (item.lift ? halted(item) : notice(item)));
    onTeams(policy.teams);
  }
}

const notice = ({ team, text }) => element("p", { class: "banner" }, team && ["Team ", teamLink(team)], text);

function halted(halt) {
  const who = halt.agent === "*" ? "every agent" : agentLink(halt.agent);
  return element("div", { class: "banner halt" },
    element("p", {}, element("strong", {}, "Halted: ", halt.host && [hostLink(halt), " for "], who), `, by ${halt.actor} at `, timeOf(halt.since)),
    copyable(halt.lift, "Copy command"),
    liftButton(halt),
  );
}
