"""`egressgate homes`: finding and deleting the home folders that `--home` keeps."""

from typing import Annotated

import typer

from egressgate.netpolicy.sandbox.homes import Home, all_homes

app = typer.Typer(help="List and delete the home folders that outlast their sandboxes.", no_args_is_help=True)


@app.command("list")
def list_() -> None:
    """Show each lasting home, and where it is."""
    homes = all_homes()
    if not homes:
        print("There are no lasting homes.")
    width = max((len(home.name) for home in homes), default=0)
    for home in homes:
        print(f"{home.name:{width}}  {home.folder}{'  (in use)' if home.is_in_use else ''}")


@app.command()
def remove(names: Annotated[list[str], typer.Argument(metavar="NAME...")]) -> None:
    """Delete homes, with the settings, logins and caches in them."""
    for name in names:
        Home(name).remove()
        print(f"Removed the home {name}.")
