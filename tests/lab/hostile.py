"""Values that a client, an origin or an admin's script may choose, as JSON text, and a model that reports them."""

import json

from tests.lab import wire
from tests.lab.origins import Handler
from tests.lab.process import rule

NUMBERS = [str(10**3000), "9" * 5000, str(2**64), "-1", "0.5", "1e308", "1e999", "NaN", "-Infinity", '"7"']
TEXTS = ['"\\ud800"', '"a\\u0000b"', json.dumps("a" * 2**20), "[" * 5000 + "]" * 5000]


class Reporting(Handler):
    """It reports the usage that the request's `X-Usage` gives, or none."""

    def do_POST(self):
        b"".join(self.body())
        count = self.headers["X-Usage"]
        usage = f'{{"usage": {{"prompt_tokens": {count}, "completion_tokens": {count}}}}}' if count else "{}"
        self.answer(usage.encode())


def model_rule(origin):
    return rule("model.test", origin.port, model={"api": "openai", "models": ["*"]}, limits={"tokens": "10000/hour"})


def ask_model(proxy, origin, count, *headers, usage=None):
    body, host = f'{{"model": "m", "max_tokens": {count}, "n": {count}}}'.encode(), f"model.test:{origin.port}"
    headers += ("Content-Type: application/json", f"Content-Length: {len(body)}", f"X-Usage: {usage or ''}")
    return proxy.ask(wire.request(f"http://{host}/v1/chat/completions", host, "POST", *headers) + body)
