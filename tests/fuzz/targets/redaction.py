"""`scan: redact`. What it sends holds no secret that a scan knows, and is JSON if the body was."""

import base64
import json

from egressgate.proxy.content import strict_json
from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.secret_scan import find, well_known
from egressgate.proxy.policy.terms import MARKER
from tests.fuzz.target import taken, target
from tests.lab.filters import END, Filtered, body_of, upload_head
from tests.lab.keys import fake_key

_OWN, _KEY = "an-own/secret+of.the~proxy", fake_key("github_token")


def _sent(body, content_type):
    head = upload_head(len(body), content_type=content_type)
    writes = Filtered(_OWN, scans=True, redacts=True).request(head, body, END)
    return body_of(writes) if END in writes[-1] else None


@target(
    json.dumps({"a": [f"x\n{_KEY} {_OWN}", fake_key("private_key")], "thinking": {"text": "a", "signature": "b"}}),
    json.dumps([base64.b64encode(_KEY.encode()).decode(), json.dumps([fake_key("aws_access_key"), "aB" * 20])]),
    f"a={_KEY}&b=%20{fake_key('entra_secret')}",
    words=f'{_KEY} {_OWN} \\n \\\\ \\u0041 \\u001b[0m %2F " "," & -----END signature encrypted_content',
)
def request_redaction(data):
    results = {
        each: _sent(data, each) for each in ("application/json", "application/x-www-form-urlencoded", "text/plain")
    }
    for content_type, sent in results.items():
        if sent is None:
            continue
        assert _OWN.encode() not in sent
        assert find(sent, [well_known()]) is None
        assert sent == data or MARKER in sent
        assert _sent(sent, content_type) == sent
        if content_type == "application/json" and taken(strict_json.load, data, refusal=Unreadable) is not None:
            strict_json.load(sent)
    return any(sent not in (None, data) for sent in results.values())
