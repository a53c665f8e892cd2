"""`console`: the link that opens a running proxy's console, signed in."""

import webbrowser
from typing import Annotated
from urllib.parse import quote

import typer

from egressgate.cli import options
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import read_token


def console(
    in_browser: Annotated[bool, typer.Option("--open", help="Open the link in a browser instead.")] = False,
    state_dir: options.StateFolder = None,
    admin: options.Admin = None,
    admin_token_file: options.AdminTokenFile = None,
) -> None:
    """Print a link to the console. It holds the admin token, so do not share it."""
    api = Deployment.find(state_dir=state_dir, admin=admin, admin_token_file=admin_token_file).admin
    api.get("whoami")  # A stopped proxy or a wrong token is explained better here than in a browser.
    link = f"http://{api.endpoint}/#token={quote(read_token(api.token_file), safe='')}"
    if not in_browser:
        print(link)
    elif not webbrowser.open(link):
        raise SetupError("No browser could be started. Run this without --open, and open the link that it prints.")
