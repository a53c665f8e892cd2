"""`token exchange`: trading a platform's token for a proxy token, from inside a sandbox."""

import os
import re
import shlex
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn
from urllib.parse import urlsplit

import msgspec
import typer

from egressgate.cli.options import Json
from egressgate.cli.output import say_json
from egressgate.netpolicy.clients.kit import proxy_variables
from egressgate.proxy.common.errors import SetupError, escaped_error, trying_to
from egressgate.proxy.common.local_http import call_directly
from egressgate.proxy.common.messages import EXCHANGE_PATH, RENEW_HEADER

_RETRY = 5
_TOKEN_IN_A_URL = re.compile(r":(egt_[0-9a-f]+)@")


def exchange(
    jwt_file: Annotated[Path, typer.Option(metavar="FILE", help="The platform's token, or /dev/stdin.")],
    proxy: Annotated[str, typer.Option(metavar="URL", envvar=["HTTPS_PROXY", "https_proxy"], help="The proxy.")],
    env_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the proxy variables there, for a shell to source.")
    ] = None,
    renew: Annotated[bool, typer.Option("--renew", help="Keep running, and keep that token alive.")] = False,
    as_json: Json = False,
) -> None:
    """Trade a Kubernetes or GitHub Actions token for a proxy token, at the proxy's own port, and print it."""
    place = urlsplit(proxy if "://" in proxy else f"http://{proxy}").netloc.rpartition("@")[2]
    if renew:
        if not env_file:
            raise SetupError("--renew needs --env-file, from which the workload takes its token.")
        _keep_alive(place, jwt_file, env_file)
    issued = _trade(place, jwt_file, None)
    if env_file:
        _write(env_file, place, issued)
    else:
        say_json(issued) if as_json else print(issued["token"])


def _keep_alive(place: str, jwt_file: Path, env_file: Path) -> NoReturn:
    """The token stays the same, even if this is started again, since a running program cannot be given another."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    token = None
    with suppress(OSError):
        token = found[1] if (found := _TOKEN_IN_A_URL.search(env_file.read_text())) else None
    while True:
        try:
            issued = _trade(place, jwt_file, token)
            _write(env_file, place, issued)
            token, pause = issued["token"], issued["ttl"] / 3
        except SetupError as error:
            print(f"egressgate: {error}", file=sys.stderr)
            pause = _RETRY
        time.sleep(pause)


def _trade(place: str, jwt_file: Path, renewed: str | None) -> Any:
    with trying_to(f"read --jwt-file {jwt_file}"):
        offered = jwt_file.read_text("utf-8-sig", "replace").strip()
    if not re.fullmatch(r"[\w-]+\.[\w-]+\.[\w-]+", offered, re.ASCII):
        raise SetupError(f"{jwt_file} does not hold one JSON Web Token, and nothing else.")
    headers = {"Authorization": f"Bearer {offered}"} | ({RENEW_HEADER: renewed} if renewed else {})
    try:
        status, text = call_directly(place, "POST", EXCHANGE_PATH, None, headers, timeout=40)
        answer = msgspec.json.decode(text)
    except (OSError, ValueError):
        raise SetupError(f"No egressgate answers at {place}. Check --proxy, or HTTPS_PROXY.") from None
    if status != 200:
        raise escaped_error(f"The proxy refused ({answer.get('reason')}). {answer.get('detail')}")
    return answer


def _write(path: Path, place: str, issued: Any) -> None:
    variables = proxy_variables(f"http://{issued['agent']}:{issued['token']}@{place}")
    draft = path.with_name(f".{path.name}.new")
    with trying_to(f"write --env-file {path}"):
        with open(draft, "w", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o640)) as file:
            file.writelines(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
        draft.replace(path)
