"""Signing a request with AWS Signature Version 4. It needs botocore, so it is imported only when a rule signs."""

import logging
from collections.abc import Iterable
from urllib.parse import parse_qsl

from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials

from egressgate.proxy.policy.aws_requests import Signing
from egressgate.proxy.policy.credentials import Secret

REPLACED = ("authorization", "date", "x-amz-date", "x-amz-security-token", "x-amz-content-sha256")
logging.getLogger("botocore").setLevel(logging.INFO)  # Its debug lines hold session tokens.


class _WithDigest:
    """The digest is known before signing, so the signer never needs the body."""

    digest: str

    def payload(self, request: AWSRequest) -> str:
        return self.digest


class _Signer(_WithDigest, SigV4Auth):  # type: ignore[misc]
    pass


class _S3Signer(_WithDigest, S3SigV4Auth):  # type: ignore[misc]
    pass


def sign(
    method: str, target: str, fields: Iterable[tuple[str, str]], signing: Signing, digest: str, secret: Secret
) -> list[tuple[str, str]]:
    """Return the headers that sign a request. `fields` are its others, without any that is among `REPLACED`."""
    path, _, query = target.partition("?")
    parameters = parse_qsl(query, keep_blank_values=True, encoding="utf-8", errors="replace")
    request = AWSRequest(method, f"https://host{path}", params=parameters)
    for name, value in fields:
        if (lower := name.lower()) in signing.headers or lower == "host" or lower.startswith("x-amz-"):
            request.headers[name] = value  # This adds to a header of the same name.
    if signing.digest:
        request.headers["X-Amz-Content-SHA256"] = digest
    keys = ReadOnlyCredentials(secret.key_id, secret.text, secret.session_token)
    signer = (_S3Signer if signing.service.startswith("s3") else _Signer)(keys, signing.service, signing.region)
    signer.digest = digest
    signer.add_auth(request)
    return [(name, value) for name, value in request.headers.items() if name.lower() in REPLACED]
