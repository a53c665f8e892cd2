"""Real S3 clients with dummy keys, through the proxy, against a server that checks signatures."""

import io
import json
import ssl
import subprocess
import time
from contextlib import closing

import httpx
import pytest
import yaml
from boto3.s3.transfer import TransferConfig
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import ClientError

from tests.lab import s3 as lab
from tests.lab import wire
from tests.lab.issuers import Mint
from tests.lab.origins import Handler, digest_of, pattern, server_context
from tests.lab.process import clean_environment, rule
from tests.lab.waiting import eventually

pytestmark = pytest.mark.xdist_group("s3")

DUMMY, URL, MiB = "added-by-egressgate", f"https://{lab.HOST}:{lab.PORT}", 2**20
ODD_KEYS = ["a b.txt", "a+b", "100%", "ünï/文件 ✓.txt", "a=b&c?d#e", "(1)!*'~@$,:"]


@pytest.fixture
def begin(s3, prepare):
    def begin(requests=("* /data", "* /data/**"), port=lab.PORT, services=("s3",), aws=None, keys=None):
        credential = {"secret": "aws", "sigv4": {"services": list(services)}}
        proxy = prepare([rule(lab.HOST, port, credential=credential, requests=list(requests))])
        (file := proxy.folder / "secrets.yaml").write_text(yaml.safe_dump({"secrets": {"aws": {"aws": aws or {}}}}))
        proxy.settings["secrets"], proxy.environment = file, s3.keys | (keys or {})
        return proxy.start()

    return begin


def boto(proxy, url=URL, **settings):
    return lab.client(url, DUMMY, DUMMY, proxy.ca, proxies={"https": proxy.url}, **settings)


def refusal(call, **arguments):
    with pytest.raises(ClientError) as caught:
        call(**arguments)
    return caught.value.response["Error"]


def test_the_server_refuses_a_wrong_signature(s3, begin):
    upload = {"Bucket": "data", "Key": "wrong", "Body": b"x"}
    assert refusal(s3.client("not-the-secret").put_object, **upload)["Code"] == "SignatureDoesNotMatch"
    proxy = begin(keys={"AWS_SECRET_ACCESS_KEY": "not-the-secret"})
    assert refusal(boto(proxy).put_object, **upload)["Code"] == "SignatureDoesNotMatch"
    assert "wrong" not in s3.keys_in("data")


def test_boto3_stores_lists_and_fetches_any_key(s3, begin):
    client = boto(proxy := begin())
    for key in (f"odd/{key}" for key in ODD_KEYS):
        client.put_object(Bucket="data", Key=key, Body=key.encode(), Metadata={"note": "two  spaces"})
        assert client.get_object(Bucket="data", Key=key)["Body"].read() == key.encode()
        assert [each["Key"] for each in client.list_objects_v2(Bucket="data", Prefix=key)["Contents"]] == [key]
        assert key in s3.keys_in("data")
        client.delete_object(Bucket="data", Key=key)
    assert not any(key in proxy.log.read_text() + proxy.output for key in (s3.secret, s3.key_id))


@pytest.mark.parametrize("algorithm", ["CRC32", "SHA256"])
def test_a_checksum_trailer_passes(s3, begin, algorithm):
    client, sent = boto(begin()), []
    client.meta.events.register("before-send.s3.PutObject", lambda request, **_: sent.append(request.headers))
    client.put_object(Bucket="data", Key="summed", Body=io.BytesIO(b"x" * 3 * MiB), ChecksumAlgorithm=algorithm)
    assert sent[0]["X-Amz-Content-SHA256"] == b"STREAMING-UNSIGNED-PAYLOAD-TRAILER"
    assert s3.direct.get_object(Bucket="data", Key="summed")["Body"].read() == b"x" * 3 * MiB


@pytest.mark.parametrize("size", [128 * MiB, pytest.param(1024 * MiB, marks=pytest.mark.long)])
def test_a_multipart_upload_and_a_large_one_stream_in_flat_memory(s3, begin, tmp_path, size):
    client = boto(proxy := begin(), read_timeout=120)
    parts = TransferConfig(multipart_threshold=5 * MiB, multipart_chunksize=5 * MiB)
    client.upload_fileobj(io.BytesIO(b"".join(pattern(17 * MiB))), "data", "parts", Config=parts)
    stored = s3.direct.get_object(Bucket="data", Key="parts")
    assert (digest_of(stored["Body"].iter_chunks(MiB)), stored["ETag"][-3:]) == (digest_of(pattern(17 * MiB)), '-4"')

    before = proxy.peak_memory()
    with (tmp_path / "large").open("w+b") as large:
        large.truncate(size)
        client.put_object(Bucket="data", Key="large", Body=large)
    assert s3.direct.head_object(Bucket="data", Key="large")["ContentLength"] == size
    assert proxy.peak_memory() - before < 32 * MiB


def test_ranges_work_and_do_not_give_away_a_stored_copy_of_the_secret_key(s3, begin):
    client, data, secret = boto(begin()), b"".join(pattern(6 * MiB)), s3.secret.encode()
    s3.direct.put_object(Bucket="data", Key="ranged", Body=data + secret + data)
    whole, start = data + b"REDACTED".ljust(len(secret), b"*") + data, len(data)

    def read(span):
        return client.get_object(Bucket="data", Key="ranged", Range=f"bytes={span}")["Body"].read()

    pieces = [read(f"{at}-{at + 7}") for at in range(start - 8, start + 48, 8)]
    assert (b"".join(pieces), read("-5"), read("0-4")) == (whole[start - 8 : start + 48], whole[-5:], whole[:5])
    assert refusal(read, span=f"{len(whole)}-")["Code"] in ("416", "InvalidRange")
    parts = TransferConfig(multipart_threshold=MiB, multipart_chunksize=start + 9)
    client.download_fileobj("data", "ranged", copy := io.BytesIO(), Config=parts)
    assert copy.getvalue() == whole


def test_s5cmd_works_too(s3, begin, tmp_path):
    proxy, data = begin(), b"".join(pattern(12 * MiB))
    (tmp_path / "up").write_bytes(data)
    keys = s3.keys | {"AWS_ACCESS_KEY_ID": DUMMY, "AWS_SECRET_ACCESS_KEY": DUMMY, "AWS_REGION": "us-east-1"}
    environment = clean_environment(HTTPS_PROXY=proxy.url, SSL_CERT_FILE=proxy.ca, **keys)

    def s5cmd(*words):
        command = [lab.program("s5cmd"), "--endpoint-url", URL, *words]
        return subprocess.check_output(command, env=environment, cwd=tmp_path, timeout=100)

    s5cmd("cp", "--part-size", "5", "up", "s3://data/go/a b+ü%.bin")
    assert s5cmd("cat", "s3://data/go/a b+ü%.bin") == data
    assert "go/a b+ü%.bin" in s3.keys_in("data")


def test_no_request_reaches_an_object_outside_the_rule(s3, begin):
    client = boto(begin(["GET,PUT,DELETE /data/mine/**", "POST /data"]))
    s3.direct.put_object(Bucket="data", Key="theirs", Body=b"private")
    client.put_object(Bucket="data", Key="mine/a", Body=b"a")
    client.copy_object(Bucket="data", Key="mine/b", CopySource="data/mine/a")

    assert refusal(client.get_object, Bucket="payroll", Key="pay.csv")["Code"] == "AccessDenied"
    for source in ("payroll/pay.csv", "data/theirs", "/data/mine/../theirs"):
        assert "egressgate" in refusal(client.copy_object, Bucket="data", Key="mine/c", CopySource=source)["Message"]
    assert (
        "egressgate"
        in refusal(client.delete_objects, Bucket="data", Delete={"Objects": [{"Key": "theirs"}]})["Message"]
    )
    assert [key for key in s3.keys_in("data") if key.startswith(("mine", "theirs"))] == ["mine/a", "mine/b", "theirs"]


def test_only_a_listed_service_is_signed_for_and_no_presigned_url(begin, web):
    origin = web(tls=server_context(lab.HOST))
    proxy, url = begin(["* /**"], origin.port), f"https://{lab.HOST}:{origin.port}"
    presigned = [
        boto(proxy, url, signature_version=version).generate_presigned_url("get_object", {"Bucket": "data", "Key": "a"})
        for version in ("s3v4", "s3")
    ]
    with httpx.Client(proxy=proxy.url, verify=ssl.create_default_context(cafile=proxy.ca), trust_env=False) as client:
        assert [client.get(each).status_code for each in (*presigned, f"{url}/data/a")] == [403] * 3
        login = "AWS4-HMAC-SHA256 Credential=a/20260101/us-east-1/s3/aws4_request, SignedHeaders=host, Signature=0"
        assert [client.get(each, headers={"Authorization": login}).status_code for each in presigned] == [403] * 2
    for call in (boto(proxy, url, service="sts").get_session_token, boto(proxy, url, service="sqs").list_queues):
        assert "which `sigv4` does not list" in refusal(call)["Message"]
    eventually(lambda: proxy.metric("egress_decisions_total", reason="unsafe_for_credential") == 7)
    assert origin.requests == []


def test_a_role_is_assumed_and_renewed_and_signs_a_body_that_has_no_digest(s3, begin, web, cleanup):
    origin, sts = web(tls=server_context(lab.HOST)), cleanup.enter_context(closing(Mint(life=6)))
    sts.role_keys = {
        "AccessKeyId": "role-key-id-0123456",
        "SecretAccessKey": "role-secret",
        "SessionToken": "role-session",
    }
    role = {"role_arn": "arn:aws:iam::123456789012:role/agent", "external_id": "ours", "sts_url": sts.url}
    url = f"https://{lab.HOST}:{origin.port}"
    client = boto(begin(["POST /"], origin.port, ["sqs"], role), url, service="sqs")

    client.list_queues()

    (seen,) = origin.requests
    assert (sts.asked[0]["RoleArn"], sts.asked[0]["ExternalId"]) == (role["role_arn"], "ours")
    assert s3.key_id in sts.requests[0].headers["Authorization"]
    names = seen.headers["Authorization"].partition("SignedHeaders=")[2].partition(",")[0].split(";")
    request = AWSRequest("POST", f"{url}/", {name: seen.headers[name] for name in names}, json.dumps({}))
    request.context["timestamp"] = seen.headers["X-Amz-Date"]
    signer = SigV4Auth(Credentials(*sts.role_keys.values()), "sqs", "us-east-1")
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    assert seen.headers["Authorization"].endswith(signature)
    assert "x-amz-security-token" in names

    sts.role_keys["SessionToken"] = "next-session"
    time.sleep(sts.life)
    client.list_queues()
    assert origin.requests[-1].headers["X-Amz-Security-Token"] == "next-session"


class Complaining(Handler):
    def do_GET(self):
        signed = f"{self.headers['Authorization']}\nx-amz-security-token:{self.headers['X-Amz-Security-Token']}\n"
        self.answer(f"<Error><Message>{signed} {signed.encode().hex(' ')}</Message></Error>".encode(), 403)


def test_a_complaint_about_the_signature_shows_no_key(s3, begin, web):
    origin, token = web(handler=Complaining, tls=server_context(lab.HOST)), "a/session+token=="
    client = boto(begin(port=origin.port, keys={"AWS_SESSION_TOKEN": token}), f"https://{lab.HOST}:{origin.port}")
    said = refusal(client.get_object, Bucket="data", Key="a")["Message"]
    assert origin.requests[0].headers["X-Amz-Security-Token"] == token
    assert [text for text in (s3.key_id, token, token.encode().hex(" ")) if text in said] == []


def test_bytes_that_are_not_ascii_are_signed_as_they_are_sent(s3, begin):
    login = "Credential=a/20270101/us-east-1/s3/aws4_request, SignedHeaders=accept-encoding;host, Signature=0"
    fields = (f"Authorization: AWS4-HMAC-SHA256 {login}", "Accept-Encoding: compress", "Content-Length: 0")
    request = wire.request("/data/noted?a=%FF", f"{lab.HOST}:{lab.PORT}", "PUT", *fields, "X-Amz-Meta-Note: NOTE")
    with begin().tls(lab.HOST, lab.PORT, inspected=True) as sock:
        assert wire.ask(sock, request.replace(b"NOTE", "voilà ✓".encode())).status == 200
    assert "noted" in s3.keys_in("data")


def test_only_a_rule_for_the_bucket_itself_lets_an_object_be_shared(s3, begin):
    narrow, where = boto(begin(["* /data/results/**"])), {"Bucket": "data", "Key": "results/shared"}
    for call, more in (
        (narrow.put_object, {"ACL": "public-read"}),
        (narrow.put_object, {"GrantRead": "id=stranger"}),
        (narrow.put_object_acl, {"AccessControlPolicy": {"Grants": []}}),
    ):
        assert "request_not_allowed" in str(refusal(call, **where, **more))
    assert where["Key"] not in s3.keys_in("data")
    narrow.put_object(**where, ACL="private")
    boto(begin()).put_object(**where, ACL="public-read")
