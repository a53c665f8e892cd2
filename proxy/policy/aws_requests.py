"""What a request to AWS asks to have signed, and which objects it touches beside the one in its path."""

import re
from collections.abc import Iterator, Sequence
from urllib.parse import unquote_plus

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.rules import Rule

NEVER_SIGNED = ("sts", "s3express")
"""Their answers hold real keys."""
_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=[^/]*/\d{8}/([a-z0-9-]{1,64})/([a-z0-9.-]{1,64})/aws4_request, ?"
    r"SignedHeaders=([^, ]*), ?Signature=\w*"
)
_DIGEST = re.compile(r"[0-9a-f]{64}|UNSIGNED-PAYLOAD|STREAMING-UNSIGNED-PAYLOAD-TRAILER")
_PRESIGNED = re.compile(r"x.amz.|awsaccesskeyid\Z|signature\Z")
_BUCKET_IN_HOST = re.compile(r"(.+)\.s3[.-].+")
_ANY_KEY = "/any%20other/key"
_FOR_OWNERS = frozenset(("private", "bucket-owner-read", "bucket-owner-full-control"))


class Unsignable(ValueError):
    """The proxy will not put its name to this request."""


class Signing(Struct, frozen=True):
    region: str
    service: str
    headers: frozenset[str]
    """Those that the client signed."""
    digest: str | None
    """The body's, as the client gave it. The origin holds the body to it, so the body can stream."""


def is_presigned(request: HttpRequest) -> bool:
    return any(map(_PRESIGNED.match, _parameters(request)))


def signing_of(request: HttpRequest, services: Sequence[str]) -> Signing:
    if is_presigned(request):
        raise Unsignable("a presigned URL may carry a stranger's authority. Make the request with an SDK")
    if not (match := _AUTHORIZATION.fullmatch(", ".join(_values(request, "authorization")))):
        raise Unsignable("it is not signed with Signature Version 4. Sign it with the dummy keys that sandboxes get")
    if match[2] not in services:
        raise Unsignable(f"it is for the service {match[2]}, which `sigv4` does not list")
    if (digest := ", ".join(_values(request, "x-amz-content-sha256"))) and not _DIGEST.fullmatch(digest):
        raise Unsignable("each chunk of its body is signed. Turn payload signing off in the client")
    return Signing(match[1], match[2], frozenset(match[3].split(";")), digest or None)


def stays_within(request: HttpRequest, rule: Rule) -> bool:
    """Return whether the rule would allow a request for each other object that this one names. Raises `Ambiguous`.

    A bucket is named by the host, or else by the path. In a path it must be one that a pattern spells out, since a
    wildcard may have been written for the keys of a bucket that is in the host's name.
    """
    patterns = rule.requests
    own_bucket = match[1] if (match := _BUCKET_IN_HOST.fullmatch(str(rule.host))) else None
    usable = patterns if own_bucket else tuple(each for each in patterns if "*" not in each.segments[0])
    for method, bucket, key in _other_objects(request, own_bucket):
        if own_bucket not in (None, bucket):
            return False
        implied = HttpRequest(method, key if own_bucket else f"/{bucket}{key}")
        if patterns and not (usable and replace(rule, requests=usable).lists(implied)):
            return False
    return True


def _other_objects(request: HttpRequest, own_bucket: str | None) -> Iterator[tuple[str, str, str]]:
    bucket = own_bucket or request.path.removeprefix("/").partition("/")[0]
    for source in _values(request, "x-amz-copy-source"):
        named, _, key = source.partition("?")[0].removeprefix("/").partition("/")
        yield "GET", named, f"/{key}"
    # These name their objects in the body or in a form of their own, so they must be allowed for all of the bucket.
    if "delete" in _parameters(request) or _values(request, "x-amz-rename-source"):
        yield "DELETE", bucket, _ANY_KEY
    # Whoever is granted access can fetch an object without the proxy. That is a right over the bucket, as ?policy is.
    if _grants_access(request):
        yield "PUT", bucket, "/" if own_bucket else ""


def _grants_access(request: HttpRequest) -> bool:
    if "acl" in _parameters(request) and request.method not in ("GET", "HEAD"):
        return True
    has_grant = any(name.lower().replace("_", "-").startswith("x-amz-grant-") for name, _ in request.headers)
    return has_grant or not _FOR_OWNERS.issuperset(_values(request, "x-amz-acl"))


def _values(request: HttpRequest, name: str) -> list[str]:
    return [value for other, value in request.headers if other.lower().replace("_", "-") == name]


def _parameters(request: HttpRequest) -> list[str]:
    query = request.target.partition("?")[2]
    return [unquote_plus(each.partition("=")[0]).lower() for each in re.split("[&;]", query)] if query else []
