"""What the standard variables mean. Nothing is sent."""

import pytest

from egressgate.proxy.audit.export.options import OtelVariables
from egressgate.proxy.common.errors import SetupError

BASE = "https://otel.example:4318"


def wanted(mode="auto", **given):
    names = {name: "OTEL_" + "EXPORTER_OTLP_" * (not name.startswith(("SDK", "LOGS_EXP"))) + name for name in given}
    return OtelVariables({names[name]: value for name, value in given.items()}).wanted(mode)


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ({}, None),
        ({"ENDPOINT": " "}, None),
        ({"TRACES_ENDPOINT": BASE, "HEADERS": "a=b"}, None),
        ({"ENDPOINT": BASE}, None),
        ({"ENDPOINT": BASE, "HEADERS": "a=b", "PROTOCOL": "grpc", "TRACES_HEADERS": "a=b", "LOGS_HEADERS": ""}, None),
        ({"LOGS_HEADERS": "a=b"}, None),
        ({"ENDPOINT": BASE, "mode": "on"}, f"{BASE}/v1/logs"),
        ({"ENDPOINT": f"{BASE}/otlp/\r", "mode": "on"}, f"{BASE}/otlp/v1/logs"),
        ({"ENDPOINT": f"{BASE}?tenant=a", "mode": "on"}, f"{BASE}/v1/logs?tenant=a"),
        ({"ENDPOINT": "https://other.example", "LOGS_ENDPOINT": f"{BASE}/in"}, f"{BASE}/in"),
        ({"ENDPOINT": BASE, "LOGS_ENDPOINT": ""}, None),
        ({"ENDPOINT": BASE, "PROTOCOL": "grpc", "LOGS_PROTOCOL": "HTTP/JSON"}, f"{BASE}/v1/logs"),
        ({"ENDPOINT": BASE, "LOGS_EXPORTER": "console, otlp"}, f"{BASE}/v1/logs"),
        ({"ENDPOINT": BASE, "LOGS_EXPORTER": "none"}, None),
        ({"LOGS_ENDPOINT": BASE, "SDK_DISABLED": "True"}, None),
        ({"ENDPOINT": "nonsense", "mode": "off"}, None),
        ({"LOGS_EXPORTER": "otlp"}, "http://localhost:4318/v1/logs"),
    ],
)
def test_where_the_log_goes(given, url):
    found = wanted(**given)
    assert (found and found.url) == url


def test_headers_are_decoded_and_keep_their_padding():
    otlp = wanted("on", ENDPOINT=BASE, HEADERS="Authorization = Basic%20YQ==, x-scope=a%2Cb+c,", TIMEOUT="2500")
    assert (otlp.headers, otlp.timeout) == ({"authorization": "Basic YQ==", "x-scope": "a,b+c"}, 2.5)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"ENDPOINT": "otel.example:4318/hunter2"}, "write an http:// or https:// URL"),
        ({"ENDPOINT": "https://me:hunter2@otel.example"}, "with no user name"),
        ({"HEADERS": "Authorization: Bearer hunter2"}, "must be name=value"),
        ({"HEADERS": "a=hunter2%0D%0Ab"}, "a character that HTTP forbids"),
        ({"HEADERS": '"a=hunter2"'}, "a character that HTTP forbids"),
        ({"PROTOCOL": "grpc"}, "only over HTTP"),
        ({"COMPRESSION": "zstd"}, "Write none or gzip"),
        ({"TIMEOUT": "10s"}, "a whole number of milliseconds"),
        ({"CLIENT_KEY": "key.pem"}, "needs OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE"),
        ({"SDK_DISABLED": "true", "mode": "on"}, "OTEL_SDK_DISABLED turns export off"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(given, words):
    with pytest.raises(SetupError, match=words) as caught:
        wanted(**{"ENDPOINT": BASE, "mode": "on"} | given)
    assert "hunter2" not in str(caught.value)
