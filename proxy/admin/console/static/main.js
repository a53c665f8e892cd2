// Signing in, and starting the panels that the token's scopes allow.

import { get } from "./api.js";
import { watchApprovals } from "./approvals.js";
import { watchDecisions } from "./decisions.js";
import { byId, setText } from "./dom.js";
import { events, poll, refreshAll } from "./poll.js";
import * as provider from "./provider.js";
import { watchRefused } from "./refused.js";
import { watchRules } from "./rules.js";
import * as session from "./session.js";
import { watchStatus } from "./status.js";
import { offerThemes } from "./theme.js";
import { watchTraffic } from "./traffic.js";

const REJECTED = "egressgate.rejected";

// A new page, so that nothing which one token could see is left for the next.
function signOut() {
  session.forget();
  location.reload();
}

const complain = (error) => setText(byId("sign-in-problem"), error.message);

async function offerProvider() {
  const settings = await provider.describe();
  if (!settings.url) return;
  setText(byId("provider"), `Sign in with ${new URL(settings.issuer).host}`);
  byId("provider").addEventListener("click", () => provider.leaveFor(settings).catch(complain));
  byId("provider").hidden = false;
}

function askForToken() {
  offerProvider().catch(complain);
  byId("sign-in").hidden = false;
  byId("token").focus();
  if (sessionStorage.getItem(REJECTED)) setText(byId("sign-in-problem"), "The proxy does not accept that token.");
  sessionStorage.removeItem(REJECTED);
  byId("sign-in").addEventListener("submit", (event) => {
    event.preventDefault();
    session.remember(byId("token").value);
    location.reload();
  });
}

function start({ name, scopes }) {
  const main = document.querySelector("main");
  if (!main.hidden) return;
  main.hidden = false;
  const may = (scope) => scopes.includes(scope) || scopes.includes("all");
  setText(byId("who"), `${name} (${scopes.join(", ")})`);
  watchStatus({ mayRead: may("read") });
  if (may("read") || may("approve")) watchApprovals({ mayAnswer: may("approve") });
  else byId("no-scope").hidden = false;
  if (may("read")) for (const watch of [watchTraffic, watchRefused, watchDecisions, watchRules]) watch();
}

session.takeFromAddress();
offerThemes();
addEventListener("hashchange", () => session.takeFromAddress() && location.reload());
document.addEventListener("visibilitychange", () => document.hidden || refreshAll());
byId("sign-out").addEventListener("click", signOut);
events.addEventListener("rejected", () => {
  sessionStorage.setItem(REJECTED, "yes");
  signOut();
}, { once: true });

await provider.comeBack().catch(complain);
if (session.token()) {
  byId("sign-out").hidden = false;
  poll({ load: () => get("whoami"), show: start, seconds: 60 });
} else {
  askForToken();
}
