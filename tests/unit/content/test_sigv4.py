"""A signature covers the bytes that are sent. Each is checked as AWS documents it, from those bytes."""

import hashlib
import hmac

import pytest
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.handlers import S3_SIGNING_NAMES

from egressgate.proxy.content.sigv4 import sign
from egressgate.proxy.policy.aws_requests import Signing
from egressgate.proxy.policy.destination import decode
from egressgate.proxy.policy.terms import Secret

DIGEST = hashlib.sha256().hexdigest()


def signed(target, fields=(), service="s3"):
    signing = Signing("us-east-1", service, frozenset(name.lower() for name, _ in fields), DIGEST)
    return dict(sign("GET", decode(target), [("Host", "a.test"), *fields], signing, DIGEST, Secret("secret", "id")))


def signature_of(canonical, moment):
    scope, key = f"{moment[:8]}/us-east-1/s3/aws4_request", b"AWS4secret"
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    text = f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{hashlib.sha256(canonical).hexdigest()}"
    return hmac.digest(key, text.encode(), "sha256").hex()


@pytest.mark.parametrize(
    ("target", "path", "query", "note"),
    [
        (b"/a?b=%FF&a", b"/a", b"a=&b=%FF", b"plain"),
        (b"/a?b=\xff+%2b", b"/a", b"b=%FF%20%2B", b"plain"),
        (b"/a#b", b"/a#b", b"", b"plain"),
        (b"/\xc3\xa9\xff", b"/\xc3\xa9\xff", b"", b"plain"),
        (b"/", b"/", b"", "voilà\N{NO-BREAK SPACE}✓".encode()),
    ],
)
def test_no_decoded_or_trimmed_copy_is_signed(target, path, query, note):
    headers = signed(target, [("X-Amz-Meta-Note", note.decode("latin-1"))])
    moment = headers["X-Amz-Date"]
    fields = {b"host": b"a.test", b"x-amz-content-sha256": DIGEST.encode(), b"x-amz-date": moment.encode()}
    fields[b"x-amz-meta-note"] = note
    lines = b"".join(b"%s:%s\n" % field for field in fields.items())
    canonical = b"\n".join((b"GET", path, query, lines, b";".join(fields), DIGEST.encode()))
    assert headers["Authorization"].endswith(signature_of(canonical, moment))


@pytest.mark.parametrize(
    "service", ["s3", "s3-outposts", "s3-object-lambda", "s3tables", "s3vectors", "s3files", "execute-api"]
)
def test_an_ordinary_request_is_signed_as_botocore_signs_it(service):
    signer = S3SigV4Auth if service in S3_SIGNING_NAMES else SigV4Auth
    target, note = "/a%20b//c/../d/?z=1&a-b=%2F&a=2&a=1", ("X-Amz-Meta-Note", "two  \t words")
    headers = signed(target.encode(), [note], service)
    authorization = headers.pop("Authorization")
    request = AWSRequest("GET", f"https://a.test{target}", headers | dict([note]))
    request.context["timestamp"] = headers["X-Amz-Date"]
    auth = signer(Credentials("id", "secret"), service, "us-east-1")
    assert authorization.endswith(
        auth.signature(auth.string_to_sign(request, auth.canonical_request(request)), request)
    )


def test_a_header_that_the_proxy_may_yet_change_is_not_signed():
    fields = [("Accept-Encoding", "compress"), ("Connection", "X-Hop"), ("X-Hop", "1"), ("Range", "bytes=0-1")]
    assert "SignedHeaders=host;range;x-amz-content-sha256;x-amz-date," in signed(b"/", fields)["Authorization"]
