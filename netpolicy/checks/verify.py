"""`verify`: one table of checks, for every back end. The probes aim only at canaries of our own."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from xml.etree import ElementTree

from msgspec.structs import replace

from egressgate.netpolicy.checks.bridge import check_bridge, check_configuration, require_stack
from egressgate.netpolicy.checks.confinement import check_confinement, check_time
from egressgate.netpolicy.checks.harness import SandboxKind
from egressgate.netpolicy.checks.host import check_host, check_terminal
from egressgate.netpolicy.checks.network import check_decisions, check_loopback
from egressgate.netpolicy.checks.workspace import check_workspace
from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.docker.image import IMAGE
from egressgate.netpolicy.findings import Finding, Outcome
from egressgate.netpolicy.sandbox.backends.own_proxy import a_proxy
from egressgate.netpolicy.sandbox.backends.process import bubblewrap
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.net.endpoints import Endpoint


def run_every_check(kind: SandboxKind, extra: Sequence[Endpoint] = ()) -> list[Finding]:
    """Return the result of every check. `extra` are real addresses that the operator asks to have probed.

    With no stack, a proxy runs meanwhile if this folder's is not running.
    """
    has_stack = kind.backend == "docker" and not engine.needs_no_stack()
    with ExitStack() as cleanup:
        if has_stack:
            require_stack(kind.deployment)
            kind = replace(kind, image=IMAGE)
        else:
            if kind.backend == "process":
                bubblewrap.check()
            kind = replace(kind, deployment=cleanup.enter_context(a_proxy(kind.deployment)))
        inside = cleanup.enter_context(kind.started())
        checks: list[Callable[[], list[Finding]]] = [
            partial(check_configuration, inside) if has_stack else partial(check_decisions, kind),
            partial(check_bridge if has_stack else check_loopback, inside, extra),
            partial(check_host, inside),
            partial(check_terminal, inside),
            partial(check_confinement, kind),
            partial(check_time, inside),
            partial(check_workspace, kind),
        ]
        with ThreadPoolExecutor(len(checks)) as pool:
            return [each for findings in pool.map(lambda check: check(), checks) for each in findings]


def as_junit(rows: list[Finding]) -> bytes:
    """Return the rows as JUnit XML. An inconclusive row is an error, not a skip, so that no CI shows it as green."""
    tags = {Outcome.FAIL: "failure", Outcome.INCONCLUSIVE: "error"}
    counts = {f"{tag}s": str(sum(row.outcome is outcome for row in rows)) for outcome, tag in tags.items()}
    if skipped := sum(row.outcome is Outcome.UNENFORCED for row in rows):
        tags[Outcome.UNENFORCED], counts["skipped"] = "skipped", str(skipped)
    suite = ElementTree.Element("testsuite", {"name": "egressgate verify", "tests": str(len(rows)), **counts})
    for row in rows:
        case = ElementTree.SubElement(suite, "testcase", classname="containment", name=escape_controls(row.name))
        if row.outcome in tags:
            ElementTree.SubElement(case, tags[row.outcome], message=escape_controls(row.detail))
    document: bytes = ElementTree.tostring(suite, "utf-8", xml_declaration=True)
    return document
