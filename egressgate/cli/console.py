"""`console`: the link that opens a running proxy's console, signed in."""

import html
import webbrowser
from typing import Annotated
from urllib.parse import quote

import typer

from egressgate.cli import options
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import StateDir, ensure_secret, read_token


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
