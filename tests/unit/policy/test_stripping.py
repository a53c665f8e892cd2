"""What is removed from a request whose rule adds a credential, beside the near misses that stay."""

import base64
import re
from urllib.parse import parse_qsl

import pytest
from hypothesis import given
from hypothesis import strategies as st

from egressgate.proxy.policy import stripping
from egressgate.proxy.policy.stripping import Stripper
from egressgate.proxy.policy.terms import PLACEHOLDER, Credential
from tests.lab.process import ROOT, egressgate, policy_text

PROTOCOLS = "sec-websocket-protocol"


def stripper(*keep, header="X-Pin"):
    return Stripper(Credential("key", header, keep=keep))


def test_the_headers_of_real_apis_go_in_every_spelling():
    names = """
        Authorization Cookie X-Api-Key Api-Key apikey X-Goog-Api-Key X-Amz-Security-Token PRIVATE-TOKEN JOB-TOKEN
        Deploy-Token Circle-Token X-Vault-Token X-Auth-Token X-Auth-Key Ocp-Apim-Subscription-Key x-functions-key
        DD-API-KEY DD-APPLICATION-KEY X-JFrog-Art-Api X-NuGet-ApiKey xi-api-key X-Shopify-Access-Token X-Sentry-Auth
        X-Registry-Auth X-Serverless-Authorization cf-aig-authorization X-Hasura-Admin-Secret X-Pin
    """
    spellings = (str, str.upper, str.lower, lambda name: name.replace("-", "_"), lambda name: name.replace("-", "."))
    assert stripper().headers((spell(name), "own") for name in names.split() for spell in spellings) == []


def test_other_headers_stay_in_their_order():
    names = """
        Host Accept Idempotency-Key Sec-WebSocket-Key X-CSRF-Token Lock-Token x-ms-continuation-token Author Accept
        X-Amzn-Client-Token x-amz-server-side-encryption-customer-key anthropic-version X-Max-Tokens X-Pinned
    """
    headers = [(name, f" value {number}") for number, name in enumerate(names.split())]
    assert stripper().headers(headers) == headers


@pytest.mark.parametrize(
    "name",
    [
        *("key", "$key", "%24key", "token", "access_token", "private_token", "api_key", "subscription-key", "x_pin"),
        *("sig", "X-Amz-Signature", "X-Amz-Credential", "client_secret", "$httpHeaders", "hapikey", "oauth_token"),
        *("API-KEY", "apiKey", "api.key", "api+key", "api%20key", "+key", "?key", "%6b%65%79", "%256Bey", "%u006Bey"),
        *("key[]", "key%5B0%5D", "[key]", "api[key", "key%00x", "%E2%84%AAey", "s%C4%B1g", "%C5%BFig", "\uff4bey"),
    ],
)
def test_a_query_parameter_goes_in_every_spelling(name):
    assert stripper().target(f"/p?a=1&{name}=own&b=2;{name}=own&{name}=own") == "/p?a=1&b=2"


@pytest.mark.parametrize(
    ("sent", "left"),
    [
        ("/p?key=own", "/p"),
        ("/p?key=own;a=1&b=2", "/p?a=1&b=2"),
        ("/p?a=1;key=own;b=2", "/p?a=1;b=2"),
        ("/p?a=1&key=own;b=2", "/p?a=1&b=2"),
        ("/p?key=;own", "/p?own"),
        ("/p?&&a=%7e+%2F;;&key=own&a=\udcff%zz&", "/p?&&a=%7e+%2F;;&a=\udcff%zz&"),
        *((same, same) for same in ("/p", "/p?", "*", "/key=1?=", "/p?q=key=1&tagged=c;key&next=%2F%3Fkey%3D1")),
        *((f"/p?{name}=1",) * 2 for name in ("pageToken", "next_token", "keys", "monkey", "filter[key]", "sort_key")),
    ],
)
def test_the_rest_of_the_query_stays_byte_for_byte(sent, left):
    assert stripper().target(sent) == left


@given(st.lists(st.sampled_from(["key", "KEY", "%6Bey", "k", "ey", "a", "=", "=", "&", ";", "%", "+"]), max_size=14))
def test_no_parser_finds_a_key_afterwards_and_nothing_is_added(pieces):
    sent = "/?" + "".join(pieces)
    left = stripper().target(sent)
    for separators in ("&", "[&;]"):
        pairs = parse_qsl(re.sub(separators, "&", left.partition("?")[2]))
        assert "key" not in [name.lower().strip() for name, _ in pairs]
    rest = iter(sent)
    assert (all(character in rest for character in left), stripper().target(left)) == (True, left)


@pytest.mark.parametrize(
    ("offered", "left"),
    [
        (["realtime, openai-insecure-api-key.own, openai-beta.realtime-v1"], ["realtime, openai-beta.realtime-v1"]),
        (["base64url.bearer.authorization.k8s.io.b3du", "v4.channel.k8s.io"], ["v4.channel.k8s.io"]),
        (["token,own,chat"], ["chat"]),
        (["Bearer", "own"], []),
        (["graphql-ws,mqtt", "v12.stomp"], ["graphql-ws,mqtt", "v12.stomp"]),
    ],
)
def test_a_key_among_websocket_subprotocols_goes(offered, left):
    headers = [(PROTOCOLS, value) for value in offered]
    assert stripper().headers(headers) == [(PROTOCOLS, value) for value in left]
    assert stripper("Sec-WebSocket-Protocol").headers(headers) == headers


def test_keep_spares_only_the_names_that_it_lists_and_never_the_placeholder():
    keeping = stripper("authorization", "SIG")
    dummies = [f"Bearer {PLACEHOLDER}", "basic " + base64.b64encode(f"git:{PLACEHOLDER}".encode()).decode(), ""]
    own = [("Authorization", "Bearer own"), ("AUTHORIZATION", "Basic \u00e9")]
    assert keeping.headers([("Cookie", "a=b"), *own, *(("Authorization", dummy) for dummy in dummies)]) == own
    assert keeping.target(f"/?key=own&sig=a%2B&sig=&sig={PLACEHOLDER.replace('-', '%2D')}") == "/?sig=a%2B&sig="


def test_the_secret_gives_way_only_to_a_kept_value_in_its_own_header():
    own, dummy, other = [("x_pin", "own")], [("X-Pin", PLACEHOLDER)], [("Cookie", "own")]
    keeping = stripper("X-Pin", "Cookie")
    pin = Credential("key", "X-Pin")
    added = [keeping.adds_secret(pin, sent, "/") for sent in (own, own + dummy, dummy, other, [])]
    assert added == [False] * 2 + [True] * 3
    assert stripper("Cookie").adds_secret(pin, own, "/")


def test_keep_changes_the_digest_by_its_meaning_and_explain_shows_it(load, tmp_path):
    def digest(**more):
        return load(policy_text([{"host": "a.test", "credential": {"secret": "key", **more}}])).digest

    assert digest() == digest(keep=[]) != digest(keep=["SIG", "x_api_key"]) == digest(keep=["X-Api-Key", "sig"])
    assert "keeps    X-Api-Key, sig" in egressgate("explain", "a.test", cwd=tmp_path).stdout


def test_the_docs_list_every_name():
    listed = set(re.findall("`(.+?)`", (ROOT / "docs/credentials.md").read_text()))
    assert {*stripping.NAMES, *stripping.ENDINGS, *stripping.HEADER_ENDINGS, *stripping.HARMLESS_ENDINGS} <= listed
