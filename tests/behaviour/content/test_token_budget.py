"""A budget of tokens holds, whatever a request holds and however long it takes."""

import gzip
import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from tests.lab.apis import Models
from tests.lab.endpoints import HOST
from tests.lab.origins import server_context
from tests.lab.process import rule
from tests.lab.waiting import eventually

MODEL = {"api": "anthropic", "models": ["*"]}


class Metered(Models):
    """It uses all of `max_tokens`. Given `system`, it waits to be released, and then uses one token."""

    def respond(self, asked):
        if "system" in asked:
            self.server.release.wait(60)
        usage = {"input_tokens": 0, "output_tokens": 1 if "system" in asked else asked["max_tokens"]}
        self.send_json({"type": "message", "content": [], "usage": usage})


@pytest.fixture
def origin(web):
    return web(handler=Metered, tls=server_context(HOST))


@pytest.fixture
def limited_to(start, origin, through):
    def limited_to(budget):
        proxy = start([rule(HOST, origin.port, model=MODEL, limits={"tokens": budget})])
        http = anthropic.DefaultHttpxClient(**through(proxy))
        url = f"https://{HOST}:{origin.port}"
        client = anthropic.Anthropic(http_client=http, base_url=url, api_key="none", max_retries=0)

        def passes(most, content="hi", **more):
            try:
                client.messages.create(
                    model="m", max_tokens=most, messages=[{"role": "user", "content": content}], **more
                )
            except anthropic.RateLimitError:
                return False
            return True

        return passes

    return limited_to


def test_of_ten_large_documents_one_passes(limited_to, origin):
    passes = limited_to("10000/day")
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "word " * 80_000}}
    with ThreadPoolExecutor(10) as pool:
        calls = [pool.submit(passes, 10, [document], system="wait") for _ in range(10)]
        eventually(lambda: sum(call.done() for call in calls) + len(origin.requests) == 10)
        origin.release.set()
    assert (sum(call.result() for call in calls), len(origin.requests)) == (1, 1)


@pytest.mark.also("redis")
def test_a_call_that_outlasts_the_period_erases_no_other_spending(limited_to, origin):
    passes = limited_to("10000/3s")
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(passes, 9000, system="wait")
        eventually(lambda: origin.requests)
        time.sleep(3.1)
        began = time.monotonic()
        assert passes(10_000)
        origin.release.set()
        assert slow.result()
    assert not passes(9000) or time.monotonic() - began > 3


def test_a_digest_of_other_bytes_than_those_sent_is_not_passed_on(site):
    site.start(model=MODEL)
    plain = json.dumps({"model": "m"}).encode()
    for body, coding in ((plain, ()), (gzip.compress(plain), [("content-encoding", "gzip")])):
        digest = ("x-amz-content-sha256", hashlib.sha256(body).hexdigest())
        assert site.post("/v1/messages", body, digest, *coding).status == 200
    digests = [seen.headers.get("x-amz-content-sha256") for seen in site.seen]
    assert digests == [hashlib.sha256(plain).hexdigest(), None]


def test_what_runs_in_the_background_is_refused_but_an_images_background_is_not(site):
    site.start(model=MODEL, requests=["POST /v1/**"], limits={"tokens": "100000/day"})
    for path, more in (("responses", {"background": True}), ("messages/batches", {"requests": []})):
        assert b"background" in site.post(f"/v1/{path}", {"model": "m", **more}).body
    assert site.seen == []
    assert site.post("/v1/images/generations", {"model": "m", "background": "transparent"}).status == 200
