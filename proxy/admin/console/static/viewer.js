// What the person who signed in may do, and the teams that they may see. This only decides what is offered: the API
// checks every call itself.

export const ANONYMOUS = "anonymous";
export const viewer = { reach: {}, teams: [] };

// Whether `pattern` takes in every agent that `agents`, a name or another pattern, stands for.
export function covers(pattern, agents) {
  if (agents === ANONYMOUS) return pattern === "*";
  return new RegExp(`^${pattern.replaceAll(".", "\\.").replace(/\*+/g, ".*")}$`).test(agents);
}

// `action` is read, approve, halt, revoke or clear.
export const mayAtAll = (action) => viewer.reach[action].length > 0;
export const may = (action, agents) => viewer.reach[action].some((pattern) => covers(pattern, agents));

export const teamNamed = (name) => viewer.teams.find((team) => team.name === name);
export const teamOf = (agent) => viewer.teams.find((team) => team.agents.some((pattern) => covers(pattern, agent)));
