"""The readers of content. Each may raise only `Unreadable`, and a stream reads the same however it is cut."""

import gzip
import json

from egressgate.proxy.content import git, graphql, mcp
from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.masking import Masker, RpcMasker, WebSocketMasker
from egressgate.proxy.content.model import ModelRequest
from egressgate.proxy.content.model_response import ModelResponse, Usage
from egressgate.proxy.content.secret_scan import StreamScan, well_known
from egressgate.proxy.content.secret_search import SecretSearch
from egressgate.proxy.content.streams import CODINGS, PIECE, Decoder, EventSplitter, data_of
from egressgate.proxy.policy.content_rules import ModelApi
from egressgate.proxy.policy.model_endpoints import EndpointAction, ModelEndpoint, endpoint_of
from egressgate.proxy.policy.operations import summarise
from egressgate.proxy.policy.request_rules import Ambiguous, HttpRequest
from tests.fuzz.target import taken, target
from tests.lab.apis import aws_event
from tests.lab.keys import fake_key

_COMMAND = f"{'0' * 40} {'1' * 40} refs/heads/a"
_ENDPOINTS = [ModelEndpoint(action, is_wrapped=wrapped) for action in EndpointAction for wrapped in (False, True)]


def _packets(*lines):
    return "".join(f"{len(line) + 4:04x}{line}" if line else "0000" for line in lines)


def _cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def _recordable(operations):
    text = summarise(operations) or ""
    assert text.isascii()
    assert text.isprintable()
    return True


@target(
    _packets(f"{_COMMAND}\0 side-band-64k push-options", _COMMAND, "", "ci.skip", "") + "PACK",
    _packets("push-cert\0", "nonce 1\n", "\n", f"{_COMMAND}\n", "-----BEGIN A-----\n", "push-cert-end\n", ""),
    words="0000 PACK shallow refs/ push-options push-option push-cert push-cert-end -----BEGIN .lock ..",
)
def git_push(data):
    def read(size):
        reader = git.PushReader("a")
        for piece in _cut(data, size):
            if not reader.is_done:
                reader.feed(piece)
        reader.finish()
        git.rejection(reader, lambda _: "no", "no")
        return reader.operations

    whole = taken(read, 2**20, refusal=Unreadable)
    assert whole == taken(read, 7, refusal=Unreadable)
    return whole and _recordable(whole)


@target(
    '[{"query": "query A($a: Int = 1) { b: c(d: [1]) @e { f } ...g } fragment g on Q { ... { h } }"}]',
    '{"query": "mutation { a }", "variables": {}, "extensions": {}}',
    words='query mutation subscription fragment on ... """ # persistedQuery sha256Hash extensions \\u',
)
def graphql_request(data):
    taken(graphql.read_get, data.decode("latin-1"), refusal=Unreadable)
    return (request := taken(graphql.read_post, "", data, refusal=Unreadable)) and _recordable(request.operations)


@target(
    '{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "a", "arguments": {"b": 1e9}}}',
    '[{"jsonrpc": "2.0", "method": "completion/complete", "params": {"ref": {"type": "ref/resource", "uri": "a"}}}]',
    '{"jsonrpc": "2.0", "id": "a", "result": {"tools": [{"name": "a"}], "cacheScope": "public"}}',
    words="resources/read prompts/get subscriptions/listen notifications resourceSubscriptions inputResponses null %2e",
)
def mcp_message(data):
    if request := taken(mcp.read, data, refusal=Unreadable):
        json.dumps(mcp.refusal(request, "no", {}))
        list(mcp.filter_lists(json.loads(data), lambda operation: False))
    return request and _recordable(request.operations)


@target(
    '{"model": "a", "max_tokens": 5, "messages": [{"content": [{"type": "image", "source": {"url": "https://a.test"}}]}]}',
    '{"model": "a", "stream": true, "tools": [{"type": "web_search", "filters": {"allowed_domains": ["a.test"]}}]}',
    words="requests params definition network_policy environment shell stream_options image_url file_data data: null "
    "fallbacks extra_body input invokeModel anthropic_version file_id conversation item_reference variables add",
)
def model_request(data):
    requests = [taken(ModelRequest, api, route, data, refusal=Unreadable) for api in ModelApi for route in _ENDPOINTS]
    for request in filter(None, requests):
        assert request.most_tokens > 0
        taken(request.ask_for_usage, refusal=Unreadable)
        _recordable(request.operations)
    return requests[0]


@target(
    'data: {"type": "message_start", "message": {"usage": {"input_tokens": 3}}}\r\n\r\ndata: [DONE]\n\n',
    words="data: choices usage response iterations output_tokens message_stop \r",
)
def model_response(data):
    splitter, usage = EventSplitter(), Usage()
    events = [event for piece in _cut(data, 5) for event in splitter.feed(piece)]
    assert b"".join(events) + splitter.rest == data
    for event in events:
        usage.read(data_of(event))
    assert (usage.tokens or 0) >= 0
    return usage.tokens


@target(
    '{"id": "a", "output": [{"id": "b", "text": "c\\"d"}], "usage": {"input_tokens": 3}}',
    'data: {"type": "message_start", "message": {"id": "a", "usage": {"input_tokens": 3}}}\n\ndata: [DONE]\n\n',
    aws_event({"type": "message_delta", "usage": {"output_tokens": 3}}),
    words='data: usage response item container file_id content reasoning \\ " \r ,1,2,3,4,5,6,7,8,9',
)
def model_response_in_any_form(data):
    def read(media_type, size):
        response = ModelResponse(media_type, gives_ids=True, is_stored=True)
        ids = set().union(*map(response.feed, _cut(data, size)), response.finish())
        assert response.held <= len(data)
        return ids, response.usage.tokens

    results = [taken(read, each, 2**20, refusal=Unreadable) for each in ("", "application/vnd.amazon.eventstream")]
    assert results[1] == taken(read, "application/vnd.amazon.eventstream", 3, refusal=Unreadable)
    read("", 3)
    return any(each and each[1] for each in results)


@target("/model/a%2Fb/invoke?model=c", "/v1/files/a/content", words="deployments messages responses ; %2F :rawPredict")
def model_endpoint(data):
    requests = [HttpRequest(method, data.decode("latin-1")) for method in ("GET", "POST")]
    found = [taken(endpoint_of, api, each, refusal=Ambiguous) for api in ModelApi for each in requests]
    return any([each and _recordable(each.operations) for each in found])  # noqa: C419


@target(gzip.compress(b"a" * 100, mtime=0) * 2)
def compressed(data):
    def decode(coding):
        decoder, size = Decoder(coding), 0
        for piece in decoder.feed(data):
            assert len(piece) <= 2 * PIECE
            if (size := size + len(piece)) > 2**22:
                return size
        decoder.finish()
        return size

    return any([taken(decode, coding, refusal=Unreadable) for coding in CODINGS])  # noqa: C419


@target(
    f"a {fake_key('github_token')} b",
    gzip.compress(fake_key("private_key").encode(), mtime=0),
    words="ghp_ AKIA Z2hw 6768705f %67 \\n \x1f",
)
def secret_scan(data):
    found = []
    search = StreamScan([well_known()], (), found.append)
    for piece in _cut(data, 64):
        list(search.feed(piece))
    search.finish()
    return found


def _masks_across_messages(data, masked):
    """A whole message goes on at once, so a secret that runs on into the next one's length loses only its end."""
    end = 0
    while (end := end + 5 + int.from_bytes(data[end + 1 : end + 5])) < len(data):
        if masked[end - 1 : end + 1] != data[end - 1 : end + 1] and not masked[end - 1 : end + 1].strip(b"REDACT*"):
            return True
    return False


@target(b"\x01\x03a/b\x89\x00\x80\x02+c", b"\0\0\0\0\x09a%2Fb%2bc", words="a/b+c %2F \\/ &#43; \\u002b &amp; YS9iK2M")
def redaction(data):
    search = SecretSearch(["a/b+c"])

    def redact(kind, size):
        masker = kind(search)
        return b"".join([*(piece for each in _cut(data, size) for piece in masker.feed(each)), masker.finish()])

    plain, in_frames, in_messages = (
        taken(redact, kind, 7, refusal=Unreadable) for kind in (Masker, WebSocketMasker, RpcMasker)
    )
    assert len(plain) == len(data)
    assert b"a/b+c" not in plain
    assert in_messages in (None, plain) or (_masks_across_messages(data, plain) and b"a/b+c" not in in_messages)
    assert len(in_frames or b"") <= len(data)
    return plain != data or in_frames
