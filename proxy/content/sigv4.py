"""Signing a request with AWS Signature Version 4. It needs botocore, so it is imported only when a rule signs.

botocore takes a request as text, and decodes, trims and encodes it again. A signature must cover the very bytes that
are sent, so the canonical request is made here from those, and botocore signs it.
"""

import hashlib
import logging
from collections.abc import Sequence
from urllib.parse import quote, unquote_to_bytes

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials
from botocore.utils import normalize_url_path

from egressgate.proxy.policy.aws_requests import Signing
from egressgate.proxy.policy.destination import encode
from egressgate.proxy.policy.terms import Secret

REPLACED = ("authorization", "date", "x-amz-date", "x-amz-security-token", "x-amz-content-sha256")
_CHANGED_LATER = ("accept-encoding", "connection", "keep-alive", "te")
"""The proxy may yet change or drop these, so they are not signed. Nor is a header that Connection names."""
_LIKE_S3 = ("s3", "s3-object-lambda", "s3-outposts")
"""These sign a path as it is sent. Every other service normalises and encodes it again, s3tables and s3vectors too."""
logging.getLogger("botocore").setLevel(logging.INFO)  # Its debug lines hold session tokens.


class _Signer(SigV4Auth):  # type: ignore[misc]
    """Its canonical request is Latin-1 text, which keeps every byte."""

    def __init__(self, target: str, signing: Signing, digest: str, secret: Secret) -> None:
        keys = ReadOnlyCredentials(secret.key_id, secret.text, secret.session_token)
        super().__init__(keys, signing.service, signing.region)
        path, _, self._query = encode(target).partition(b"?")
        self._path = path.decode("latin-1")
        if signing.service not in _LIKE_S3:
            self._path = quote(normalize_url_path(self._path), safe="/~", encoding="latin-1")
        self._digest = digest

    def canonical_request(self, request: AWSRequest) -> str:
        pairs = (each.partition(b"=") for each in self._query.split(b"&") if each)
        query = sorted((_escaped(name), _escaped(value)) for name, _, value in pairs)
        headers = self.headers_to_sign(request)
        lines = (f"{name}:{','.join(map(_trimmed, headers.get_all(name)))}\n" for name in sorted(set(headers)))
        parts = (self._path, "&".join(map("=".join, query)), "".join(lines), self.signed_headers(headers))
        return "\n".join((request.method, *parts, self._digest))

    def string_to_sign(self, request: AWSRequest, canonical_request: str) -> str:
        digest = hashlib.sha256(canonical_request.encode("latin-1")).hexdigest()
        return "\n".join(("AWS4-HMAC-SHA256", request.context["timestamp"], self.credential_scope(request), digest))


def _escaped(part: bytes) -> str:
    return quote(unquote_to_bytes(part.replace(b"+", b" ")), safe="")


def _trimmed(value: str) -> str:
    """Fold ASCII white space only. What text would take for another kind may be a byte of a UTF-8 character."""
    return b" ".join(value.encode("latin-1").split()).decode("latin-1")


def sign(
    method: str, target: str, fields: Sequence[tuple[str, str]], signing: Signing, digest: str, secret: Secret
) -> list[tuple[str, str]]:
    """Return the headers that sign a request. `fields` are its others, without any that is among `REPLACED`."""
    request = AWSRequest(method, "https://host/")
    named = (word for name, value in fields if name.lower() == "connection" for word in value.lower().split(","))
    signed = signing.headers - {*_CHANGED_LATER, *map(str.strip, named)}
    for name, value in fields:
        if (lower := name.lower()) in signed or lower == "host" or lower.startswith("x-amz-"):
            request.headers[name] = value  # This adds to a header of the same name.
    if signing.digest or signing.service in _LIKE_S3:
        request.headers["X-Amz-Content-SHA256"] = digest
    _Signer(target, signing, digest, secret).add_auth(request)
    return [(name, value) for name, value in request.headers.items() if name.lower() in REPLACED]
