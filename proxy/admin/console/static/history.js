// The search of the audit log. An agent's page is the same search, with the agent fixed.

import { haltAgentButton, haltHostButton, haltTeamButton, revokeButton } from "./actions.js";
import { changed, current, filled } from "./address.js";
import { ApiError, get } from "./api.js";
import { actions } from "./confirm.js";
import { byId, dotted, element, fill, setText } from "./dom.js";
import { replicaWarning, withZone } from "./format.js";
import { teamLink, timeOf } from "./links.js";
import { PAGE, showRecords } from "./records.js";
import { showSummary, TOP } from "./summary.js";
import { showTaints } from "./taints.js";
import { aboutTeam } from "./teams.js";
import { teamNamed, teamOf, viewer } from "./viewer.js";

const PERIODS = { "15m": "15 minutes", "1h": "1 hour", "24h": "24 hours", "7d": "7 days", "30d": "30 days" };
const DEFAULT_PERIOD = "24h";
const CATCHING_UP_MS = 3000;
const form = byId("search");
const fields = [...form.elements].filter((field) => field.name);
let searching, timer, shown;

function asked() {
  const { view, name, query: { cursor, ...query } } = current();
  const agent = view === "agent" ? name : undefined;
  return { agent, cursor, filters: { since: DEFAULT_PERIOD, ...filled(query), ...filled({ agent }) } };
}

export function startHistory() {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const typed = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]));
    const address = changed({ ...typed, since: withZone(typed.since), until: withZone(typed.until), cursor: null });
    if (address === location.hash) search();
    else location.hash = address;
  });
  byId("periods").addEventListener("click", ({ target }) => target.hash === location.hash && search());
  byId("more-filters").addEventListener("click", () => showFilters(!form.classList.contains("open")));
  actions.addEventListener("done", () => byId("history").hidden || search());
}

function showFilters(wanted) {
  form.classList.toggle("open", wanted);
  byId("more-filters").ariaExpanded = String(wanted);
}

export function showHistory() {
  const { agent, filters } = asked();
  for (const field of fields) {
    field.value = filters[field.name] ?? "";
    field.parentElement.classList.toggle("used", Boolean(field.value));
  }
  for (const name of ["agent", "team"]) form.elements[name].disabled = Boolean(agent);
  fill(byId("periods"), Object.entries(PERIODS).map(([since, label]) =>
    element("a", { class: "button", href: changed({ since, until: null, cursor: null }), "aria-current": since === filters.since && !filters.until }, label)));
  byId("clear").href = changed(Object.fromEntries(Object.keys(current().query).map((name) => [name, null])));
  showHeading();
  search();
}

// The heading names what the search is about, and offers what can be done about it.
export function showHeading() {
  const { agent, filters } = asked();
  const team = agent ? teamOf(agent) : teamNamed(filters.team);
  setText(byId("history-title"), agent ? `Agent ${agent}` : "History");
  fill(byId("history-note"), team && dotted(["Team ", teamLink(team.name)], aboutTeam(team)));
  fill(byId("history-actions"),
    filters.agent && haltAgentButton(filters.agent),
    filters.agent && !filters.agent.includes("*") && revokeButton(filters.agent),
    team && !agent && haltTeamButton(team),
    haltHostButton(filters.host, agent),
  );
  fill(byId("team-names"), viewer.teams.map(({ name }) => element("option", { value: name })));
}

async function search() {
  const { agent, cursor, filters } = asked();
  const results = byId("results");
  showTaints(agent);
  clearTimeout(timer);
  searching?.abort();
  const { signal } = (searching = new AbortController());
  results.ariaBusy = "true";
  setText(byId("searching"), results.hidden ? "Searching…" : "");
  try {
    const [summary, page] = await Promise.all([
      get("records/summary", { ...filters, top: TOP }, { signal }),
      get("records", { ...filters, cursor, limit: PAGE, folded: true }, { signal }),
    ]);
    setText(byId("search-problem"), "");
    showCoverage(summary);
    showSummary(summary, agent);
    showRecords(page, filters);
    results.hidden = false;
    if (shown?.search === JSON.stringify(filters) && shown.cursor !== cursor) byId("records-title").focus(); // A page was turned.
    shown = { search: JSON.stringify(filters), cursor };
    if (!summary.covers.complete) timer = setTimeout(() => byId("history").hidden || search(), CATCHING_UP_MS);
  } catch (error) {
    if (signal.aborted) return; // A newer search has overtaken it.
    if (!(error instanceof ApiError)) throw error;
    setText(byId("search-problem"), error.message);
    results.hidden = true; // The earlier results would pass for those of this search.
  }
  results.ariaBusy = "false";
  setText(byId("searching"), "");
}

function showCoverage({ since, until, covers }) {
  const exact = element("a", { href: changed({ since, until }) }, "Link to this exact period");
  const kept = covers.from ? ["its records go back to ", timeOf(covers.from)] : "it has no records yet";
  const warning = (text) => element("p", { class: "banner" }, text);
  fill(byId("coverage"),
    element("p", { class: "quiet small" }, dotted(["From ", timeOf(since), " to ", timeOf(until)], exact)),
    element("p", { class: "quiet small" }, dotted(`Proxy ${covers.instance}`, kept)),
  );
  fill(byId("caveats"),
    covers.others && warning(replicaWarning(covers)),
    !covers.complete && warning("The index of the audit log is still being built, so some records are missing here and in exports. This view refreshes until it has them all."),
  );
}
