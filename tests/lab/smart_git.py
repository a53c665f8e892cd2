"""An origin that is a real git server, with a small LFS store beside it."""

import json
import os
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from urllib.parse import unquote

from tests.lab.origins import Handler, Web


class GitHandler(Handler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        if "/info/lfs/" in path:
            return self._lfs(*path.split("/info/lfs/"))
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
            "PATH_INFO": unquote(path),
            "QUERY_STRING": query,
        }
        with TemporaryFile() as output:
            pipes = {"stdin": subprocess.PIPE, "stdout": output, "stderr": subprocess.DEVNULL}
            with suppress(BrokenPipeError), subprocess.Popen(["git", "http-backend"], env=environment, **pipes) as git:
                git.stdin.writelines(self.body())
            output.seek(0)
            head, _, body = output.read().partition(b"\r\n\r\n")
        fields = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return self.answer(body, int(fields.pop("Status", "200")[:3]), **fields)

    do_POST = do_PUT = do_GET

    def _lfs(self, repository, route):
        body, stored = b"".join(self.body()), Path(self.directory, f"lfs-{route.rpartition('/')[2]}")
        if route == "objects/batch":
            asked, objects = json.loads(body), f"https://{self.headers['Host']}{repository}/info/lfs/objects"
            for each in asked["objects"]:
                each["actions"] = {asked["operation"]: {"href": f"{objects}/{each['oid']}"}}
            answer = json.dumps({"objects": asked["objects"]}).encode()
            self.answer(answer, **{"Content-Type": "application/vnd.git-lfs+json"})
        elif self.command == "PUT":
            stored.write_bytes(body)
            self.answer(b"")
        else:
            self.answer(stored.read_bytes()) if stored.exists() else self.answer(b"", 404)


GitServer = partial(Web, handler=GitHandler)
