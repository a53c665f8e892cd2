"""The `packages` rule: which of a registry's packages an agent may read.

`PackagesRule.judge` is the one place that says so, for the decision on a download and for the filter of an index alike.
What it allows at one moment it allows at every later one, so no download is cut because the clock has moved.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.common.text import printable
from egressgate.proxy.common.units import format_duration, format_time
from egressgate.proxy.policy.content_rules import ContentRule, Names
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.destination import Url, parse_url
from egressgate.proxy.policy.ecosystems import Ecosystem, PackageList, normalise, split_version
from egressgate.proxy.policy.operations import Operation, OperationKind, summarise
from egressgate.proxy.policy.request_rules import RequestPattern, parse_request_pattern

PACKAGE_REASONS = (Reason.PACKAGE_NOT_ALLOWED, Reason.PACKAGE_TOO_NEW, Reason.PACKAGE_MALICIOUS)
_READS = parse_request_pattern("GET,HEAD /**")
_AUDITS = parse_request_pattern("POST /**/-/npm/v1/security/**")


class Package(Struct, frozen=True):
    """What is known of one release, or of one of its files. With no version, it is the package's page in the index."""

    name: str
    version: str | None = None
    published: float | None = None
    """A Unix time."""
    advisory: str | None = None
    """The id of a record that lists it."""

    def __str__(self) -> str:
        return self.name if self.version is None else f"{self.name}@{self.version}"


class PackageOperation(Operation, frozen=True, kw_only=True):
    package: Package


class PackageRefusal(Struct, frozen=True):
    reason: Reason
    detail: str
    """Why, and what would allow it. It follows a sentence that names the package."""


class PackagesRule(ContentRule, frozen=True, dict=True, cache_hash=True):
    key = "packages"
    lists: ClassVar[dict[OperationKind, str]] = {}
    """No one list decides on a package, so `judge` stands in for `allows`."""
    ecosystem: Ecosystem
    index: str
    """The index's URL, which ends with a slash."""
    names: Names = ("*",)
    deny: Names = ()
    min_age: float | None = None
    """In seconds."""
    min_age_except: Names = ()
    advisories: Names = ()
    """The paths of OSV records. They start at the main policy's folder, whichever of its files has the rule."""
    audit: bool = False

    @cached_property
    def index_url(self) -> Url:
        return parse_url(self.index)

    @cached_property
    def allowed(self) -> PackageList:
        return PackageList(self.ecosystem, self.names)

    @cached_property
    def denied(self) -> PackageList:
        return PackageList(self.ecosystem, self.deny, refuses=True)

    @cached_property
    def exempt(self) -> PackageList:
        return PackageList(self.ecosystem, self.min_age_except)

    @property
    def protocol(self) -> str:
        return f"the {self.ecosystem} registry at {self.index}"

    @property
    def scope(self) -> str:
        audits = ". For `npm audit`, set `audit: true`" * (self.ecosystem is Ecosystem.NPM and not self.audit)
        return f"reads of {self.protocol} and of its packages' files, and no publishing or login{audits}"

    def own_requests(self) -> tuple[RequestPattern, ...]:
        """These are only the outer bounds. `route_of` says which of them are the registry's reads."""
        return (_READS, _AUDITS) if self.audit else (_READS,)

    def requests_in_digest(self) -> tuple[RequestPattern, ...]:
        return ()

    def needs_date(self, name: str) -> bool:
        """Return whether any release of this package is judged by its date."""
        return self.min_age is not None and not self.exempt.versions_of(normalise(self.ecosystem, name)).is_all

    def lists_versions_of(self, name: str) -> bool:
        """Return whether `names` or `deny` tells one version of this normalised name from another."""
        return self.allowed.versions_of(name).is_some or self.denied.versions_of(name).is_some

    def judge(self, package: Package, now: float) -> PackageRefusal | None:
        """Return why the rule refuses a package at the Unix time `now`, if it does."""
        try:
            name, version = normalise(self.ecosystem, package.name), package.version
        except ValueError:
            return PackageRefusal(Reason.PACKAGE_NOT_ALLOWED, f"That is not the name of a package in {self.ecosystem}.")
        if package.advisory:
            detail = f"The advisory {printable(package.advisory)} lists it. Use another version, or another package."
            return PackageRefusal(Reason.PACKAGE_MALICIOUS, detail)
        if self.denied.has(name, version):
            other = "package" if self.denied.has(name, None) else "version"
            return PackageRefusal(
                Reason.PACKAGE_NOT_ALLOWED, f"It is listed in `deny` under `packages`. Use another {other}."
            )
        if not self.allowed.has(name, version):
            return PackageRefusal(Reason.PACKAGE_NOT_ALLOWED, "If it is needed, add it to `names` under `packages`.")
        if version is None or self.min_age is None or self.exempt.has(name, version):
            return None
        if package.published is None:
            why = "The registry gives no date for it, so `min_age` cannot be checked."
            fix = f"Add {name} to `min_age_except`, or remove `min_age` if this registry has no dates."
            return PackageRefusal(Reason.PACKAGE_TOO_NEW, f"{why} {fix}")
        if now >= (ready := package.published + self.min_age):
            return None
        why = f"It is newer than {format_duration(self.min_age)}, and will be old enough at {format_time(ready)}."
        fix = f"Use an older version, or add {name}@{printable(version)} to `min_age_except`."
        return PackageRefusal(Reason.PACKAGE_TOO_NEW, f"{why} {fix}")

    def __str__(self) -> str:
        if self.min_age is None:
            return super().__str__()
        return super().__str__().replace(f"min_age: {self.min_age}", f"min_age: {format_duration(self.min_age)}")


def package_operation(package: Package) -> Operation:
    """Return package:NAME@VERSION, or package:NAME for a page of the index, carrying all that is known of it."""
    return PackageOperation(OperationKind.PACKAGE, str(package), package=package)


def package_of(operation: Operation) -> Package:
    return operation.package if isinstance(operation, PackageOperation) else Package(*split_version(operation.name))


def judge_packages(decision: Decision, operations: Sequence[Operation], now: float, *, reports: bool) -> Decision:
    """Narrow the decision on a head. What an advisory lists is refused in report mode too."""
    rule = decision.matched
    assert rule
    assert isinstance(rule.content, PackagesRule)
    decision = replace(decision, operation=summarise(operations))
    for operation in operations:
        if operation.kind is OperationKind.PACKAGE:
            refusal = rule.content.judge(package_of(operation), now)
        else:
            refusal = PackageRefusal(Reason.CONTENT_NOT_ALLOWED, rule.content.advice(operation))
        if refusal:
            name = summarise([operation])
            refused = decision.overruled(refusal.reason, f"Rule {rule.id} does not allow {name}. {refusal.detail}")
            if not reports or refusal.reason is Reason.PACKAGE_MALICIOUS:
                return replace(refused, operation=name)
            if decision.verdict is Verdict.ALLOW:
                decision = replace(refused, verdict=Verdict.WOULD_DENY, operation=name)
    return decision
