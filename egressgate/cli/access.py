"""`token`, `approvals`, `halt`, `admin` and `console`: governing a running proxy, through its admin API."""

import html
import sys
import webbrowser
from typing import Annotated
from urllib.parse import quote

import typer

from egressgate.cli import options, questions
from egressgate.cli.options import Json, parsed, takes
from egressgate.cli.output import say, say_json, say_table
from egressgate.cli.token_exchange import exchange
from egressgate.netpolicy.admin_client import AdminClient
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.proxy.access.scopes import SYNTAX
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import StateDir, ensure_secret, read_token
from egressgate.proxy.common.units import parse_duration
from egressgate.proxy.policy.restrictions import Halted

token_app = typer.Typer(help="Agents' identities.", no_args_is_help=True)
approvals_app = typer.Typer(help="Requests that wait for a person.", no_args_is_help=True)
admin_app = typer.Typer(help="Named admin tokens.", no_args_is_help=True)

Id = Annotated[str, typer.Argument(metavar="ID")]
Name = Annotated[str, typer.Argument(metavar="NAME")]


def console(
    in_browser: Annotated[bool, typer.Option("--open", help="Open the link in a browser instead.")] = False,
    state_dir: options.StateFolder = None,
    admin: options.Admin = None,
    admin_token_file: options.AdminTokenFile = None,
) -> None:
    """Print a link to the console. It holds the admin token, so do not share it."""
    deployment = Deployment.find(state_dir=state_dir, admin=admin, admin_token_file=admin_token_file)
    api = deployment.admin
    api.get("whoami")  # A stopped proxy or a wrong token is explained better here than in a browser.
    link = f"http://{api.endpoint}/#token={quote(read_token(api.token_file), safe='')}"
    if not in_browser:
        print(link)
    elif not webbrowser.open(_write_redirect(deployment.state, link)):
        raise SetupError("No browser could be started. Run this without --open, and open the link that it prints.")


def _write_redirect(state: StateDir, link: str) -> str:
    """Return the URL of a private page that leads to the link. Every user can read a browser's command line."""
    state.create()
    page, target = state.path.absolute() / "console.html", html.escape(link)
    text = f'<!doctype html><meta http-equiv="refresh" content="0;url={target}"><a href="{target}">The console</a>\n'
    page.unlink(missing_ok=True)
    ensure_secret(page, text.encode)
    return page.as_uri()


def _api(
    state_dir: options.StateFolder = None, admin: options.Admin = None, admin_token_file: options.AdminTokenFile = None
) -> AdminClient:
    return Deployment.find(state_dir=state_dir, admin=admin, admin_token_file=admin_token_file).admin


@token_app.command()
@takes(_api)
def issue(
    api: AdminClient,
    agent: Annotated[str, typer.Option(metavar="NAME", help="The agent that it is for.")],
    principal: Annotated[str, typer.Option(metavar="WHO", help="The person whom the agent acts for.")],
    ttl: Annotated[str, typer.Option(metavar="TIME", help="How long it lasts.")] = "15m",
    rule: Annotated[list[str] | None, typer.Option(metavar="ID", help="Narrow it to these rules.")] = None,
    address: Annotated[str | None, typer.Option(metavar="IP", help="Also identify a client by this address.")] = None,
    only_host: options.OnlyHosts = None,
    taint: options.Taints = None,
    as_json: Json = False,
) -> None:
    """Print a new token, for http://AGENT:TOKEN@proxy."""
    asked = {"agent": agent, "principal": principal, "rules": rule or None, "address": address}
    more = {name: values for name, values in (("only_hosts", only_host), ("taints", taint)) if values}
    issued = api.call("POST", "tokens", {**asked, **more, "ttl": parsed("--ttl", parse_duration, ttl)})
    if warning := issued.get("warning"):
        print(warning, file=sys.stderr)
    say_json(issued) if as_json else print(issued["token"])


@token_app.command("list")
@takes(_api)
def list_tokens(api: AdminClient, as_json: Json = False) -> None:
    """Show the tokens that have not expired."""
    found = api.get("tokens")
    columns = ("id", "agent", "principal", "expires", "address", "revoked")
    say_json(found) if as_json else say_table(columns, found["tokens"], "There are no tokens.")


@token_app.command()
@takes(_api)
def revoke(
    api: AdminClient,
    token: Annotated[str | None, typer.Argument(metavar="[TOKEN]", help="The token, or its id.")] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="All of this agent's tokens instead.")] = None,
    release: Annotated[bool, typer.Option("--release", help="Free its address, or let it exchange again.")] = False,
) -> None:
    """Revoke a token, and cut its connections. Exit 1 if there is none."""
    answer = api.call("POST", "tokens/revoke", {"token": token, "agent": agent, "release": release})
    revoked, released = answer["revoked"], answer.get("released", [])
    said = [f"Revoked {', '.join(revoked)}."] * bool(revoked) + [f"{each} may exchange again." for each in released]
    say(" ".join(said) or "There is no such token, or it has expired.")
    raise typer.Exit(0 if said else 1)


token_app.command()(exchange)


@approvals_app.command("list")
@takes(_api)
def list_approvals(api: AdminClient, as_json: Json = False) -> None:
    """Show the requests that wait."""
    found = api.get("approvals")
    rows = [entry | {"request": questions.describe(entry)} for entry in found["approvals"]]
    columns = ("id", "agent", "principal", "client", "request", "purpose", "attempts", "expires")
    say_json(found) if as_json else say_table(columns, rows, "Nothing waits for approval.")


@approvals_app.command()
@takes(_api)
def approve(
    api: AdminClient,
    id: Id,
    duration: Annotated[
        str | None,
        typer.Option("--for", metavar="TIME", help="All with this method and path, or a tunnel's destination."),
    ] = None,
    same_request: Annotated[
        bool, typer.Option("--same-request", help="With --for, only those with the same query too.")
    ] = False,
    whole_host: Annotated[
        bool, typer.Option("--whole-host", help="With --for, any method and path at this host and port.")
    ] = False,
) -> None:
    """Let one request through, now or on its retry."""
    if same_request and whole_host:
        raise SetupError("--same-request narrows --for, and --whole-host widens it. Give only one of them.")
    scope = "request" if same_request else "destination" if whole_host else None
    if scope and not duration:
        flag = "--same-request" if same_request else "--whole-host"
        raise SetupError(f"{flag} needs --for. Give that too, or neither to approve one request.")
    asked = {"seconds": parsed("--for", parse_duration, duration), "scope": scope}
    questions.say_approved(api.call("POST", questions.route(id, "approve"), asked), duration)


@approvals_app.command()
@takes(_api)
def deny(api: AdminClient, id: Id) -> None:
    """Refuse a request that waits."""
    questions.say_denied(api.call("POST", questions.route(id, "deny")))


approvals_app.command()(questions.watch)


@takes(_api)
def halt(
    api: AdminClient,
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="One agent, or a pattern. Default: every client.")
    ] = None,
    team: Annotated[str | None, typer.Option(metavar="NAME", help="Every agent of this team.")] = None,
    host: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Only traffic to this host, written as in a deny.")
    ] = None,
    lift: Annotated[bool, typer.Option("--lift", help="End that halt.")] = False,
    show: Annotated[bool, typer.Option("--list", help="Only show the halts in force.")] = False,
    as_json: Json = False,
) -> None:
    """Cut the traffic of an agent, of a team, to a host, or all of it, and refuse it until the halt is lifted."""
    asked = {key: value for key, value in (("agent", agent), ("team", team), ("host", host)) if value is not None}
    if show and (asked or lift):
        raise SetupError("--list shows every halt and changes none. Give it alone.")
    found = api.get("halts") if show else api.call("POST", "halts/lift" if lift else "halts", asked)
    if warning := found.get("warning"):
        print(warning, file=sys.stderr)
    if as_json:
        return say_json(found)
    for each in found["halts"]:
        halted = Halted(each["agent"], each.get("host"))
        say(("HALTED ", "bold red"), f"{halted}, by {each['actor']} since {each['since']}")
        say(("  To end it: " + halted.lift_command, "dim"))
    return None if found["halts"] else say("Nothing is halted.")


@admin_app.command()
@takes(_api)
def add(
    api: AdminClient,
    name: Name,
    scope: Annotated[list[str], typer.Option("--scope", metavar="SCOPE", help=f"One of: {SYNTAX}.")],
) -> None:
    """Print a new admin token, for --admin-token-file."""
    print(api.call("POST", "admins", {"name": name, "scopes": scope})["token"])


@admin_app.command("list")
@takes(_api)
def list_admins(api: AdminClient, as_json: Json = False) -> None:
    """Show the named admin tokens."""
    found = api.get("admins")
    rows = [admin | {"scopes": " ".join(admin["scopes"])} for admin in found["admins"]]
    say_json(found) if as_json else say_table(("name", "scopes"), rows, "There are no named admin tokens.")


@admin_app.command()
@takes(_api)
def remove(api: AdminClient, name: Name) -> None:
    """Revoke a named admin token."""
    api.call("DELETE", f"admins/{quote(name, safe='')}")
    say(f"Removed {name}.")
