"""The rule that `allow --packages` writes for an index, and what the user is told of it."""

import json
from collections.abc import Iterator, Sequence

from msgspec import Struct

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.policy.destination import Destination, Url, parse_target, parse_url
from egressgate.proxy.policy.ecosystems import Ecosystem
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.patterns import only_host
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.rules import Rule
from egressgate.review.editing import Addition

MIN_AGE = "3d"


class IndexSurvey(Struct, frozen=True):
    """What a look at an index has shown."""

    url: str
    places: Sequence[Url]
    """The index, and then one file on each host that has files, or Go's checksums."""
    addresses: Sequence[str]
    """The private addresses that the hosts' names have."""
    has_dates: bool | None
    """None if no package was there to tell from."""
    has_files: bool
    """Whether it is known where the files are."""
    needs_login: bool
    uses_shells_proxy: bool

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(_host(place.destination) for place in self.places))


def rule_for_index(ecosystem: Ecosystem, url: str, policy: Policy, agent: str | None, now: float) -> Rule | None:
    """Return the `packages` rule that this agent already has for the index."""
    wanted = (ecosystem, url.removesuffix("/") + "/")
    for rule in policy.governing(parse_url(url).destination, agent):
        is_same = isinstance(rule.content, PackagesRule) and (rule.content.ecosystem, rule.content.index) == wanted
        if is_same and rule.is_for(agent) and not rule.expired(now):
            return rule
    return None


def require_no_way_round(survey: IndexSurvey, policy: Policy, agent: str | None, now: float) -> None:
    """Raise if a rule lets the index or its files be read unchecked. Beside it, the new one would protect nothing."""
    for place in survey.places:
        for rule in policy.governing(place.destination, agent):
            applies = only_host(rule.host) and not rule.content and rule.is_for(agent) and not rule.expired(now)
            if applies and rule.lists(HttpRequest("GET", place.path)):
                raise SetupError(
                    f"Rule {rule.id} at {rule.source} allows every package on {rule.host}, which would cancel a "
                    "`packages` rule. Delete it, and run this again."
                )


def addition(ecosystem: Ecosystem, survey: IndexSurvey, id: str, agent: str | None, purpose: str | None) -> Addition:
    """Return the rule. Every value is in quotes, since the index or a client chose it."""

    def entry(id: str, hosts: Sequence[str], addresses: Sequence[str]) -> str:
        keys = {"hosts": hosts, "purpose": purpose or "installing packages"}
        keys |= {"agents": [agent] if agent else [], "resolves_to": addresses}
        lines = [
            "# Installs alone: no publishing and no logins. `names`, `deny` and `advisories` narrow it further.",
            f"- id: {id}",
            *(f"  {key}: {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items() if value),
            *[f"  # {_credential(ecosystem, id)}"] * survey.needs_login,
            "  packages:",
            f"    ecosystem: {ecosystem}",
            f"    index: {json.dumps(survey.url)}",
            *[f"    min_age: {MIN_AGE}"] * _has_min_age(ecosystem, survey),
        ]
        return "".join(f"{line}\n" for line in lines)

    # A host that is an address cannot share an entry with `resolves_to`.
    numbered = [host for host in survey.hosts if survey.addresses and not isinstance(parse_target(host).host, str)]
    named = entry(id, [host for host in survey.hosts if host not in numbered], survey.addresses)
    return Addition([named, entry(f"{id}-by-address", numbered, ())] if numbered else [named], [])


def explanation(ecosystem: Ecosystem, survey: IndexSurvey, id: str) -> Iterator[str]:
    """Say what the new rule does, and what is left for the user to do."""
    yield f"Sandboxes may install from {', '.join(survey.hosts)}, and cannot publish there."
    if _has_min_age(ecosystem, survey):
        yield "A release must be 3 days old. To exempt your own packages, list them in `min_age_except`."
    elif ecosystem is Ecosystem.GO:
        yield "The rule has no `min_age`, because a Go module's author chooses its date."
    else:
        yield "This index gives no dates, so the rule has no `min_age`, and a release of any age is allowed."
    if survey.addresses:
        yield f"The rule's `resolves_to` allows the private {', '.join(survey.addresses)}."
    if survey.needs_login:
        yield "The index needs a login, which the proxy can add so that no sandbox holds it. Take the # from this line"
        yield f"of the rule{', and put in your user name' * (ecosystem in (Ecosystem.PYPI, Ecosystem.GO))}:"
        yield f"  {_credential(ecosystem, id)}"
        yield "Then set INDEX_TOKEN to your token or password, and add this to the secrets file:"
        yield "  secrets:"
        yield f"    {id}: {{env: INDEX_TOKEN, hosts: [{json.dumps(str(survey.places[0].destination.host))}]}}"
        yield "If you use `egressgate agent`, it will ask you to accept that change."
    if not survey.has_files:
        yield "No package could be looked at. If a download is refused on another host, add that to the rule's `hosts`."
    if survey.has_dates is None and ecosystem is not Ecosystem.GO:
        yield "It is not known whether the index gives dates. If it does not, installs fail until you remove `min_age`."
    if survey.uses_shells_proxy:
        yield "The index was reached through your shell's proxy. For sandboxes, name that in EGRESSGATE_UPSTREAM."


def _has_min_age(ecosystem: Ecosystem, survey: IndexSurvey) -> bool:
    return ecosystem is not Ecosystem.GO and survey.has_dates is not False


def _credential(ecosystem: Ecosystem, secret: str) -> str:
    """Return the key that sends a token as the ecosystem's own client does."""
    form = {Ecosystem.NPM: "", Ecosystem.CARGO: ', value: "{secret}"'}.get(ecosystem, ", basic: USER")
    return f"credential: {{secret: {secret}{form}}}"


def _host(destination: Destination) -> str:
    return str(destination).removesuffix(":443")
