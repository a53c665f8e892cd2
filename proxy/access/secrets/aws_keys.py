"""The program that gets the keys of botocore's default chain, or those of a role that is assumed with them.

The chain may call STS, a metadata service or a `credential_process`, and sets no limit on the time or the size of what
it is answered. So it runs in a process of its own, which can be killed. The program reads a `KeysJob` from standard
input, and prints a `KeysAnswer`.
"""

import os
import resource
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from egressgate.proxy.access.secrets.sources import Aws

_TIMEOUT = 10
_MAX_GROWTH = 2**28


class KeysJob(Struct):
    aws: Aws
    roots: list[str]
    """The files of the trusted CAs."""
    upstream: str | None
    upstream_ca: str | None


class Keys(Struct):
    secret_key: str
    key_id: str
    session_token: str | None
    expires: float | None = None


type KeysAnswer = Keys | str
"""The keys, or why there are none."""


def main() -> None:
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=KeysJob)
    threading.Thread(target=_watch_memory, daemon=True).start()
    # The file has no name, since the proxy may have no folder that it can write.
    with tempfile.TemporaryFile(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as roots:
        roots.write(b"\n".join(Path(path).read_bytes() for path in job.roots))
        roots.flush()
        sys.stdout.buffer.write(msgspec.json.encode(_answer(job, f"/dev/fd/{roots.fileno()}")))


def _watch_memory() -> None:
    """End the process if an answer fills its memory. A limit of the kernel's would bind a `credential_process` too."""
    start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    while (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start) * 1024 < _MAX_GROWTH:
        time.sleep(0.05)
    sys.stdout.buffer.write(msgspec.json.encode("AWS gave an answer that is too large"))
    sys.stdout.flush()
    os._exit(0)


def _answer(job: KeysJob, roots: str) -> KeysAnswer:
    from botocore.exceptions import ClientError

    try:
        session = _session(job, roots)
        return _assume_role(session, job.aws) if job.aws.role_arn else _from_chain(session)
    except ClientError as error:
        return f"STS refused it ({ascii(error.response['Error'].get('Code'))[:60]})"
    except Exception as error:  # An answer of another form can raise anything, and the text may quote it.
        return f"AWS's keys cannot be had ({type(error).__name__})"


def _session(job: KeysJob, roots: str) -> Any:
    import botocore.config
    import botocore.session

    session = botocore.session.Session(profile=job.aws.profile)
    config = botocore.config.Config(
        proxies={"https": job.upstream} if job.upstream else {},
        proxies_config={"proxy_ca_bundle": job.upstream_ca} if job.upstream_ca else None,
        connect_timeout=_TIMEOUT,
        read_timeout=_TIMEOUT,
        retries={"total_max_attempts": 1},
    )
    session.set_default_client_config(config)
    session.set_config_variable("ca_bundle", roots)
    return session


def _from_chain(session: Any) -> KeysAnswer:
    if (found := session.get_credentials()) is None:
        return "AWS's default chain has no keys. Set AWS_ACCESS_KEY_ID and its secret, or a profile"
    keys = found.get_frozen_credentials()
    return Keys(keys.secret_key, keys.access_key, keys.token)


def _assume_role(session: Any, aws: Aws) -> Keys:
    sts = session.create_client("sts", aws.region, endpoint_url=aws.sts_url)
    more = {"ExternalId": aws.external_id} if aws.external_id else {}
    keys = sts.assume_role(RoleArn=aws.role_arn, RoleSessionName="egressgate", **more)["Credentials"]
    return Keys(keys["SecretAccessKey"], keys["AccessKeyId"], keys["SessionToken"], keys["Expiration"].timestamp())


if __name__ == "__main__":
    main()
