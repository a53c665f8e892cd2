"""An origin that is a real git server."""

import os
import subprocess
from functools import partial

from tests.lab.origins import Handler, Web


class _GitHandler(Handler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        headers = {
            "CONTENT_TYPE": "Content-Type",
            "HTTP_CONTENT_ENCODING": "Content-Encoding",
            "GIT_PROTOCOL": "Git-Protocol",
        }
        environment = {name: self.headers.get(header, "") for name, header in headers.items()} | {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": self.directory,
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "anyone",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
        }
        output = subprocess.run(
            ["git", "http-backend"], input=b"".join(self.body()), env=environment, capture_output=True
        )
        head, _, body = output.stdout.partition(b"\r\n\r\n")
        fields = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self.answer(body, int(fields.pop("Status", "200")[:3]), **fields)

    do_POST = do_GET


GitServer = partial(Web, handler=_GitHandler)
