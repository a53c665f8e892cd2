"""Seeded properties of the readers: each finds what was put in, however it is spelled or cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from egressgate.proxy.content import git, graphql, mcp, strict_json
from egressgate.proxy.content.errors import ContentTooLarge, Unreadable
from egressgate.proxy.content.model import ModelRequest
from egressgate.proxy.content.model_response import Usage
from egressgate.proxy.content.streams import EventSplitter, data_of
from egressgate.proxy.policy.content_rules import ModelApi
from egressgate.proxy.policy.model_endpoints import EndpointAction, ModelEndpoint

NAMES = st.text("abcXYZ_", min_size=1, max_size=6)
SIZES = st.integers(1, 50)
ZERO, SOME = "0" * 40, "1" * 40
SIGNATURE = ["-----BEGIN SSH SIGNATURE-----", "abc=", "-----END SSH SIGNATURE-----"]


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def named(operations):
    return [str(operation) for operation in operations]


def packets(*lines):
    return b"".join(b"0000" if line is None else b"%04x%s" % (len(line.encode()) + 4, line.encode()) for line in lines)


def certificate(commands, signature=SIGNATURE, capabilities=""):
    lines = ["certificate version 0.1", "pusher a", "", *commands, *signature, "push-cert-end"]
    return [f"push-cert\0{capabilities}", *(f"{line}\n" for line in lines)]


def read_push(data, size=2**16):
    reader = git.PushReader("acme/app")
    for piece in cut(data, size):
        if not reader.is_done:
            reader.feed(piece)
    reader.finish()
    return named(reader.operations)


@given(
    st.lists(st.tuples(NAMES, st.booleans()), min_size=1, max_size=5), st.lists(NAMES, max_size=3), st.booleans(), SIZES
)
def test_a_push_gives_every_ref_and_option(refs, options, signed, size):
    commands = [f"{SOME} {ZERO if deletes else SOME} refs/heads/{name}" for name, deletes in refs]
    capabilities = " report-status" + " push-options" * bool(options)
    lines = (
        certificate(commands, capabilities=capabilities)
        if signed
        else [f"{commands[0]}\0{capabilities}", *commands[1:]]
    )
    data = packets(f"shallow {SOME}", *lines, None, *([*(f"{each}=1" for each in options), None] if options else []))
    wanted = [f"{'delete' if deletes else 'push'}:refs/heads/{name}" for name, deletes in refs]
    assert read_push(data + b"PACK...", size) == wanted + [f"push_option:{each}" for each in options]


GOOD, MAIN = f"{ZERO} {SOME} refs/heads/agent", f"{ZERO} {SOME} refs/heads/main"


@pytest.mark.parametrize(
    "data",
    [
        packets(GOOD, None, MAIN, None),
        packets(None, MAIN, None),
        packets(f"{GOOD}\n{MAIN}", None),
        packets(GOOD, f"{GOOD}\0 push-options", None, "merge", None),
        packets(f"{GOOD}\0agent=a\tpush-options", None),
        packets(GOOD),
        packets(GOOD, *certificate([MAIN]), None),
        packets(*certificate([GOOD]), MAIN, None),
        packets(*certificate([GOOD], [*SIGNATURE, MAIN, *SIGNATURE]), None),
        packets("push-cert\0", f"pusher a\n\n{MAIN}\n", "\n", *certificate([GOOD])[4:], None),
        packets(f"{ZERO} {SOME} HEAD", None),
        packets(f"{ZERO} {SOME * 2}"[:105] + " refs/heads/a", None),
        b"+031" + packets(GOOD, None),
        b"0001" + packets(GOOD, None),
    ],
)
def test_a_push_that_a_server_could_read_another_way_is_refused(data):
    with pytest.raises(Unreadable):
        read_push(data)


def test_a_push_has_a_most_refs():
    assert len(read_push(packets(*[GOOD] * (git.MAX_LINES - 1), None))) == git.MAX_LINES - 1
    with pytest.raises(ContentTooLarge):
        read_push(packets(*[GOOD] * git.MAX_LINES, None))


@given(st.lists(st.tuples(NAMES, st.lists(st.sampled_from(["alias", "inline", "spread"]), max_size=4)), min_size=1))
def test_graphql_gives_every_root_field_however_it_is_wrapped(fields):
    fragments, selections = [], []
    for name, wrappers in fields:
        text = f'{"decoy: " * ("alias" in wrappers)}{name}(a: "}}") {{ inner }}'
        for wrapper in wrappers:
            if wrapper == "inline":
                text = f"... on Mutation {{ {text} }}"
            elif wrapper == "spread":
                fragments.append(f"fragment f{len(fragments)} on Mutation {{ {text} ...f0 }}")
                text = f"...f{len(fragments) - 1}"
        selections.append(text)
    body = json.dumps({"query": f"mutation {{ {' '.join(selections)} }} {' '.join(fragments)}"}).encode()
    assert set(named(graphql.read_post("", body).operations)) == {f"mutation:{name}" for name, _ in fields}


@given(st.lists(NAMES, min_size=1, max_size=4), st.sampled_from(["method", "params", "name"]), st.data())
def test_mcp_gives_every_tool_and_refuses_every_other_spelling_of_a_key(names, key, data):
    batch = [{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name}} for name in names]
    text = json.dumps(batch)
    assert named(mcp.read(text.encode()).operations) == [f"tool:{name}" for name in names]
    letters = [data.draw(st.sampled_from([each, each.upper(), *"\u017f" * (each == "s")])) for each in key]
    with pytest.raises(Unreadable):
        mcp.read(text.replace(f'"{key}":', f'"{"".join(letters)}": "other", "{key}":', 1).encode())


@given(
    st.sampled_from(list(ModelApi)),
    st.sampled_from(["url", "image_url", "file_url", "server_url", "videoUrl", "file_data"]),
    st.lists(st.sampled_from(["content", "source", "output", "anything", None]), max_size=30),
)
def test_a_url_is_found_at_any_depth(api, key, path):
    value = {key: "https://far.test/a?b"}
    for step in path:
        value = {step: value} if step else [{"type": "text"}, value]
    request = ModelRequest(
        api, ModelEndpoint(EndpointAction.INFERENCE), json.dumps({"model": "m", "messages": value}).encode()
    )
    assert named(request.operations) == ["model:m", "url:far.test:443"]


@pytest.mark.parametrize(
    ("more", "wanted"),
    [
        ({"tools": [{"type": "function", "parameters": {"url": "x"}}, {"type": "local_shell"}]}, []),
        ({"tools": [{"type": "shell", "environment": {"type": "local"}}]}, []),
        ({"tools": [{"type": "shell"}]}, ["hosted_tool:shell"]),
        ({"tools": [{"type": "namespace", "tools": [{"type": "new_thing"}]}]}, ["hosted_tool:new_thing"]),
        ({"input": [{"type": "additional_tools", "tools": [{"type": "file_search"}]}]}, ["hosted_tool:file_search"]),
        ({"tools": [{"type": "web_search"}]}, ["hosted_tool:web_search", "hosted_tool:open_web"]),
        (
            {"tools": [{"type": "web_search", "filters": {"allowed_domains": ["A.test"]}}]},
            ["hosted_tool:web_search", "domain:a.test"],
        ),
        ({"tools": [{"type": "mcp", "connector_id": "c"}]}, ["hosted_tool:mcp", "hosted_tool:mcp_connector"]),
        (
            {"tools": [{"type": "shell", "environment": {"network_policy": {"allowed_domains": ["a.test"]}}}]},
            ["hosted_tool:shell", "domain:a.test"],
        ),
        ({"tools": [{"urlContext": {}}]}, ["hosted_tool:urlContext", "hosted_tool:open_web"]),
        ({"tools": [{"type": "function", "url_context": None}]}, ["hosted_tool:url_context", "hosted_tool:open_web"]),
        ({"tools": [{"name": "decoy", "googleSearch": {}}]}, ["hosted_tool:googleSearch"]),
        ({"tools": {"add": [{"type": "file_search"}, {"reference": {"name": "a"}}]}}, ["hosted_tool:file_search"]),
        ({"fallbacks": ["a", {"m": ["b"]}, {"model": "~vendor/c"}]}, ["model:a", "model:b", "model:~vendor/c"]),
        ({"fallbacks": [{"model": "m", "web_search_options": {}}]}, ["hosted_tool:open_web"]),
        ({"context_window_fallback_dict": {"m": "a"}, "deployment_id": "b"}, ["model:b", "model:a"]),
        ({"extra_body": {"enable_search": True, "model": "a"}}, ["hosted_tool:enable_search", "model:a"]),
        ({"input": [{"id": "msg_1"}, {"id": "msg_own", "role": "user", "content": "hi"}]}, ["stored_id:msg_1"]),
        ({"input": [{"type": "reasoning", "id": "rs_1", "encrypted_content": ""}]}, ["stored_id:rs_1"]),
        ({"input": [{"type": "reasoning", "id": "rs_1", "encrypted_content": "abc"}]}, []),
        ({"safeguards": [{"classifier_context": {"remote_url": "git@a.test:b"}}]}, []),
        (
            {"prompt": {"variables": {"schema": {"type": "input_file", "file_id": "f"}}}},
            ["hosted_tool:prompt", "stored_id:f"],
        ),
        ({"web_search_options": {}}, ["hosted_tool:open_web"]),
        ({"prompt": {"id": "stored"}}, ["hosted_tool:prompt"]),
        ({"type": "tool_use", "input": [{"image_url": "http://a.test"}]}, ["url:a.test:80"]),
        ({"input": [{"image_url": "data:image/png;base64,AAAA", "annotations": [{"url": "https://cited.test"}]}]}, []),
    ],
)
def test_what_openai_would_do(more, wanted):
    request = ModelRequest(
        ModelApi.OPENAI, ModelEndpoint(EndpointAction.INFERENCE), json.dumps({"model": "m", **more}).encode()
    )
    assert named(request.operations) == ["model:m", *wanted]


@pytest.mark.parametrize(
    "more",
    [
        {"Model": "large"},
        {"model": "small,large"},
        {"model": None},
        {"Fallbacks": ["large"]},
        {"Model_ID": "large"},
        {"conversation": {"ID": "conv_1"}},
        {"input": [{"Type": "item_reference", "id": "msg_1", "content": "a"}]},
        {"previous_response_id": {"id": "resp_1"}},
        {"input": [{"Tools": [{"type": "web_search"}]}]},
        {"tools": [{"type": "function", "TYPE": "web_search"}]},
        *({"input": [{"image_url": url}]} for url in ("file:///etc/passwd", "//a.test", "https://a.test@b.test/")),
    ],
)
def test_a_model_request_that_could_be_read_another_way_is_refused(more):
    with pytest.raises(Unreadable):
        ModelRequest(
            ModelApi.OPENAI, ModelEndpoint(EndpointAction.INFERENCE), json.dumps({"model": "m", **more}).encode()
        )


def test_text_does_not_count_as_structure():
    text = '\\"[0,],\\' * 500_000
    assert strict_json.load(json.dumps([text]).encode()) == [text]
    with pytest.raises(ContentTooLarge):
        strict_json.load(json.dumps([text, *[""] * 2**20]).encode())


def test_iterations_that_the_totals_leave_out_are_counted():
    steps = [{"input_tokens": 900, "output_tokens": 50}, {"input_tokens": 10, "output_tokens": 5}]
    (usage := Usage()).read(json.dumps({"usage": steps[1] | {"iterations": steps}}).encode())
    assert usage.tokens == 965


@given(st.lists(NAMES, max_size=5), st.sampled_from(["\n", "\r\n", "\r"]), SIZES)
def test_events_are_cut_apart_with_no_byte_changed(texts, end, size):
    stream, splitter = "".join(f"id: 1{end}data: {text}{end}{end}" for text in texts).encode(), EventSplitter()
    events = [event for piece in cut(stream, size) for event in splitter.feed(piece)]
    assert (b"".join(events), splitter.rest) == (stream, b"")
    assert [data.decode() for data in map(data_of, events) if data] == texts
