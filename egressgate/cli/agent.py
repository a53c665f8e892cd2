"""`agent`: a coding agent on this project, contained, in one command."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec import structs

from egressgate.agents.keys import keys_of
from egressgate.agents.profile import Profile, find_install, furnish, load_profile, shipped_names, shipped_profile
from egressgate.cli import acceptance, foreground, options, run
from egressgate.cli.agent_access import Access, AccessSetup
from egressgate.cli.options import FOLDERS, IDENTITY, LIMITS, takes, under
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.sandbox.homes import Home
from egressgate.netpolicy.sandbox.sandbox import DefaultLimit, Sandbox, deployment_of
from egressgate.netpolicy.sandbox.settings import listed, parse_ports
from egressgate.netpolicy.sandbox.workspace.mounts import ShareMode, require_safe_location
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.trust import find_project
from egressgate.proxy.policy.agents import Subject, parse_agent
from egressgate.proxy.policy.content_rules import ModelRule
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.taints import Taint
from egressgate.proxy.policy.terms import Mode

_MAX_TASKS = 8192
_MAX_HOSTS = 12
_PRIVATE = "private"
_IN_FOLDER = ("/bin/sh", "-c", 'cd "./$0" && exec "$@"')


def _sandbox(
    backend: Annotated[str, typer.Option(hidden=True)] = "process",
    agent: Annotated[
        str | None, under(IDENTITY, metavar="NAME", help="Its identity. Default: made from NAME and the project.")
    ] = None,
    host_tools: Annotated[bool, under(FOLDERS, help="Show it your own toolchains, read-only.")] = True,
    timeout: Annotated[str, under(LIMITS, metavar="TIME", help="When the sandbox is killed.")] = "24h",
    cpus: Annotated[float | None, under(LIMITS, metavar="N", help="Cores.", show_default="all")] = None,
    memory: Annotated[
        str | None, under(LIMITS, metavar="SIZE", help="Memory, with no swap.", show_default="3/4 of the machine's")
    ] = None,
    pids: Annotated[
        int | None, under(LIMITS, metavar="N", help="Processes and threads.", show_default=str(_MAX_TASKS))
    ] = None,
    **shared: Any,
) -> Sandbox:
    """Read `run`'s flags. Those that are named here have defaults that suit hours of building."""
    if backend != options.BackendName.PROCESS:
        raise SetupError("`agent` runs this machine's own install, so its back end is `process`. Remove --backend.")
    options.parsed("--agent", parse_agent, agent)
    try:
        parse_ports(shared["publish"] or ())
    except SetupError as error:  # Claude Code's -p is its prompt.
        raise SetupError(f"{error} The agent's own flags go after --.") from None
    machines_mebibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20
    usual = {"cpus": os.cpu_count() or 1, "memory": machines_mebibytes * 3 // 4 * 2**20, "pids": _MAX_TASKS}
    given = {"cpus": cpus, "memory": memory, "pids": pids}
    shared |= {name: DefaultLimit(usual[name]) if value is None else value for name, value in given.items()}
    return run.sandbox(
        backend=options.BackendName.PROCESS, agent=agent, host_tools=host_tools, timeout=timeout, **shared
    )


_FLAGS = {**signature(run.sandbox).parameters, **signature(_sandbox).parameters}
_sandbox.__signature__ = Signature(  # type: ignore[attr-defined]
    [flag for name, flag in _FLAGS.items() if name not in ("shared", "image", "runtime")]
)


@takes(_sandbox)
def agent(
    sandbox: Sandbox,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME [-- ARGS]", help=f"One of {', '.join(shipped_names())}, and its own arguments."),
    ] = None,
    profile_file: Annotated[
        Path | None, typer.Option("--profile", metavar="FILE", help="In place of NAME, for any other program.")
    ] = None,
    review: Annotated[bool, typer.Option(help="Hold its changes until you apply them.")] = False,
    private: Annotated[
        bool | None,
        typer.Option(help="Whether this project holds private data, which closes the public web. Default: ask once."),
    ] = None,
    yes: acceptance.Yes = False,
    tty: Annotated[
        bool | None, typer.Option("--tty/--no-tty", "-t", help="Give it a terminal. Default: if you are at one.")
    ] = None,
    fail_on_refusal: foreground.FailOnRefusal = False,
    refusals: foreground.RefusalsFile = None,
) -> None:
    """Run a coding agent on this project, in a sandbox that can reach only what the policy allows."""
    profile, arguments = _choose_profile(words or [], profile_file)
    here, (project, deployment) = Path.cwd(), _find_project(sandbox)
    workspace = Path(sandbox.workspace or project).resolve()
    install = find_install(profile, workspace)
    require_safe_location(workspace)  # Nothing is written in a folder that cannot be shared.
    setup = AccessSetup(profile, workspace, deployment, sandbox.agent, is_shipped=profile_file is None, yes=yes)
    access = setup.ask_named_proxy() if sandbox.admin else setup.prepare_project()
    home = Home(sandbox.home or access.name)
    furnish(home, workspace, access.launch.files, profile.instructions)
    # A placeholder for a key that the user lacks would keep the agent from its subscription, or from another key.
    lacking = {key.variable: "" for key in keys_of(profile.presets) if key not in access.keys}
    is_private = (private is not None or _PRIVATE not in sandbox.taints) and setup.is_private(access, private)
    sandbox = replace(
        sandbox,
        agent=sandbox.agent or access.name,
        home=home.name,
        taints=list(dict.fromkeys([*sandbox.taints, *[_PRIVATE] * is_private])),
        programs=install.paths,
        env={**lacking, **access.launch.variables, **sandbox.env},
        workspace=workspace,
        workspace_mode=ShareMode.REVIEW if review else sandbox.workspace_mode if sandbox.workspace else ShareMode.RW,
    )
    foreground.tell(f"egressgate: {line}" for line in _introduction(profile, access, sandbox))
    command = [*install.argv, *access.launch.arguments, *arguments]
    if workspace in here.parents:
        command = [*_IN_FOLDER, str(here.relative_to(workspace)), *command]
    has_terminal = os.isatty(0) and os.isatty(1) if tty is None else tty
    run.in_foreground(sandbox, command, has_terminal, fail_on_refusal, refusals)


def _choose_profile(words: Sequence[str], file: Path | None) -> tuple[Profile, Sequence[str]]:
    """Return the profile, and the arguments for its program."""
    if file:
        return load_profile(file), words
    if not words:
        raise SetupError(f"Name the agent, which is one of {', '.join(shipped_names())}. Or give --profile FILE.")
    return shipped_profile(words[0]), words[1:]


def _find_project(sandbox: Sandbox) -> tuple[Path, Deployment]:
    """Return the folder that has the policy, or else the top of this repository, where a new policy then goes."""
    deployment = deployment_of(sandbox)
    settings = deployment.settings
    if not settings.is_named("policy") and os.path.lexists(settings.policy):
        return settings.project, deployment
    top = find_project(".git")
    return top, deployment if settings.is_named("policy") else structs.replace(
        deployment, settings=settings.for_project(top)
    )


def _introduction(profile: Profile, access: Access, sandbox: Sandbox) -> Iterator[str]:
    """Say what the agent may reach, what it holds, and what becomes of its changes."""
    if access.policy:
        yield f"{profile.name} may reach {_reach(access.policy, sandbox.agent, listed(sandbox.taints))}"
    if access.keys:
        yield f"the proxy adds your {' and '.join(key.variable for key in access.keys)}, which the sandbox never holds."
    elif access.is_subscription:
        yield f"there is no key, so {profile.name} signs in by itself. The sandbox then holds that login."
    fate = {
        ShareMode.RW: "reach your folder, and `egressgate changes undo` takes them back.",
        ShareMode.REVIEW: "wait for `egressgate changes apply`.",
    }
    if sandbox.workspace_mode in fate:
        yield f"its changes {fate[ShareMode(sandbox.workspace_mode)]}"
    if profile.note:
        yield f"{profile.name}: {profile.note}"


def _reach(policy: Policy, agent: str | None, taints: Sequence[str]) -> str:
    team, subject = policy.team_of(agent), Subject(agent, taints=tuple(Taint(name.lower()) for name in taints))
    if (team or policy).mode is Mode.REPORT and not taints:
        return "ANY public host that is not denied, because the policy is in report mode."
    models_first = sorted(policy.allows, key=lambda rule: not isinstance(rule.content, ModelRule))
    rules = (rule for rule in models_first if rule.is_for(agent) and not policy.untolerated(rule, subject))
    every = list(dict.fromkeys("ANY public host" if rule.public else str(rule.host) for rule in rules))
    hosts = ", ".join(every[:_MAX_HOSTS]) or "no host"
    if rest := every[_MAX_HOSTS:]:
        hosts += f", and {len(rest):,} more that the policy lists"
    otherwise = "waits for your answer in `egressgate approvals watch`" if policy.asks_by_default else "is refused"
    if taints:
        return f"{hosts}, since only those rules say `tolerates: [{', '.join(taints)}]`."
    return f"{hosts}. Anything else {otherwise}."
