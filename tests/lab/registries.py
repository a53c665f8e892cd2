"""Package registries that real clients can install from, with release dates that a test chooses.

    pypi = registry(PyPI, files_host=FILES)
    old, new = pypi.add("sample", "1.0.0"), pypi.add("sample", "2.0.0", age=HOUR)
    proxy = start([pypi.rule(min_age="3d")])
    ...
    assert pypi.downloads == [old]

Every package's code has its version, so that a test can see which release was installed.
"""

import base64
import gzip
import hashlib
import html
import io
import json
import re
import tarfile
import time
import zipfile
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import formatdate
from functools import cached_property
from urllib.parse import unquote, urlsplit

from tests.lab.origins import Handler, Web, server_context
from tests.lab.process import rule

HOUR, DAY = 3600, 86400
INDEX, FILES = "index.pkg.test", "files.pkg.test"
PYPI_JSON, PYPI_HTML = "application/vnd.pypi.simple.v1+json", "application/vnd.pypi.simple.v1+html"
ABBREVIATED = "application/vnd.npm.install-v1+json"


@dataclass(eq=False)
class File:
    """One file of a release. Its `path` is what follows the registry's prefix."""

    name: str
    version: str
    published: float | None
    requires: dict
    extra: dict = field(repr=False)
    path: str = ""
    url: str = ""
    data: bytes = field(default=b"", repr=False)

    @property
    def filename(self):
        return self.path.rpartition("/")[2]

    @property
    def sha256(self):
        return hashlib.sha256(self.data).hexdigest()


@dataclass
class Answer:
    body: bytes = b""
    type: str = "application/json"
    status: int = 200
    headers: dict = field(default_factory=dict)

    @cached_property
    def etag(self):
        return f'"{hashlib.md5(self.body).hexdigest()}"'

    @cached_property
    def gzipped(self):
        return gzip.compress(self.body, 1)


def _json(value, type="application/json", **more):
    return Answer(json.dumps(value, separators=(",", ":")).encode(), type, **more)


NOT_FOUND = _json({"error": "Not found"}, status=404)


def _iso(moment, digits):
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec=digits).replace("+00:00", "Z")


def tarball(files):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, text in files.items():
            (entry := tarfile.TarInfo(name)).size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))
    return gzip.compress(packed.getvalue(), 1, mtime=0)


def zipped(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


class Registry(Web):
    """What the four have in common. Each of its `requests` also has the `status` that it got, and its `body`.

    The options make it a private mirror:

    - `prefix` comes before every path, such as "/repository/all".
    - `login` is the Authorization header that it demands.
    - `files_host` is another name, under which alone it serves files. With `redirects`, the index names its own host,
      which redirects there.
    - Without `dates`, its documents have none.
    - With `one_etag`, all forms of a document have the same ETag.

    `max_age` is how long clients may keep a document without asking. A document in `overrides`, by its path after the
    prefix, is sent in place of the real one. With `tls=None` it speaks plain HTTP.
    """

    ecosystem = index_path = None

    def __init__(
        self,
        name=INDEX,
        *,
        prefix="",
        login=None,
        files_host=None,
        redirects=False,
        dates=True,
        one_etag=False,
        max_age=300,
        **options,
    ):
        self.name, self.files_host = name, files_host or name
        self.hosts = list(dict.fromkeys((self.name, self.files_host)))
        self.prefix, self.login, self.redirects = prefix, login, redirects
        self.dates, self.one_etag, self.max_age = dates, one_etag, max_age
        self.packages, self.files, self.overrides, self._documents = defaultdict(list), {}, {}, {}
        self.downloads = []
        """The file of each request for one, or for a part of one, or for its metadata."""
        options = {"tls": server_context(*self.hosts)} | options
        self.scheme = "https" if options["tls"] else "http"
        super().__init__(handler=_Handler, **options)
        self.url = self.url_on(name)
        self.files_url = self.url if redirects else self.url_on(self.files_host)
        self.index = self.url + self.index_path

    def url_on(self, host):
        return f"{self.scheme}://{host}{'' if self.port in (80, 443) else f':{self.port}'}{self.prefix}"

    def rule(self, **keys):
        """Return a `packages` rule for this registry, with these further keys."""
        return self.plain_rule() | {"packages": {"ecosystem": self.ecosystem, "index": self.index, **keys}}

    def plain_rule(self):
        allow = rule(self.name, self.port, inspect=True)
        del allow["host"]
        return {"hosts": self.hosts, **allow}

    def add(self, name, version, age=30 * DAY, requires=None, *, contents=None, extra=None, **kind):
        """Publish a file `age` seconds ago, or with no date if that is None, and return it.

        `requires` maps names to ranges in the ecosystem's own notation. `contents` has more files for the archive,
        and `extra` more fields for its entry in the index.
        """
        file = File(name, version, None if age is None else time.time() - age, requires or {}, extra or {})
        file.path, file.data = self.build(file, contents or {}, **kind)
        file.url = self.files_url + file.path
        self.packages[self.normalise(name)].append(file)
        self.files[file.path] = file
        self.changed()
        return file

    def changed(self):
        """Call this after changing an option or a file by hand, since documents are written only once."""
        self._documents.clear()

    def forget(self):
        self.requests.clear()
        self.downloads.clear()

    @property
    def writes(self):
        return [seen for seen in self.requests if seen.method not in ("GET", "HEAD")]

    def asked_about(self, name):
        return [seen for seen in self.requests if name.lower() in unquote(seen.path).lower()]

    def normalise(self, name):
        return name

    def date_of(self, file, digits):
        return _iso(file.published, digits) if self.dates and file.published is not None else None

    def read(self, host, path, accept):
        if path in self.overrides:
            return self.overrides[path]
        if file := self.files.get(path.removesuffix(".metadata")):
            if host == self.files_host:
                self.downloads.append(file)
                body = file.data if path == file.path else self.metadata(file).encode()
                kept = {"Accept-Ranges": "bytes", "Cache-Control": "public, max-age=31536000, immutable"}
                return Answer(body, "application/octet-stream", headers=kept)
            moved = Answer(status=302, headers={"Location": self.url_on(self.files_host) + path})
            return moved if self.redirects else NOT_FOUND
        if host != self.name:
            return NOT_FOUND
        if (path, accept) not in self._documents:
            self._documents[path, accept] = self.document(path, accept) or NOT_FOUND
        return self._documents[path, accept]

    def write(self, path, body):
        """Accept whatever is sent, so that only the proxy can be why a client fails to publish or to log in."""
        return _json({"ok": True, "token": "granted"})


class _Handler(Handler):
    def do_GET(self):
        registry, path = self.server, unquote(urlsplit(self.path).path)
        self.seen = next(each for each in reversed(registry.requests) if each.headers is self.headers)
        self.seen.body = b"".join(self.body())
        if registry.login and self.headers["Authorization"] != registry.login:
            return self.send(_json({"error": "Log in"}, status=401), {"WWW-Authenticate": 'Basic realm="mirror"'})
        if not path.startswith(f"{registry.prefix}/"):
            return self.send(NOT_FOUND, {})
        path, host = path.removeprefix(registry.prefix), self.headers["Host"].partition(":")[0]
        if self.command not in ("GET", "HEAD"):
            return self.send(registry.write(path, self.seen.body), {})
        answer = registry.read(host, path, self.headers["Accept"] or "*/*")
        if answer.status != 200:
            return self.send(answer, {})
        etag = registry.read(host, path, "*/*").etag if registry.one_etag and path not in registry.files else None
        return self.send_found(answer, etag or answer.etag)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def send_found(self, answer, etag):
        headers, has_ranges = {"ETag": etag}, "Accept-Ranges" in answer.headers
        if not has_ranges:
            headers |= {"Cache-Control": f"public, max-age={self.server.max_age}", "Vary": "Accept, Accept-Encoding"}
        if self.headers["If-None-Match"]:
            is_unchanged = etag in self.headers["If-None-Match"]
        else:
            is_unchanged = self.headers["If-Modified-Since"] == answer.headers.get("Last-Modified", "")
        if is_unchanged:
            return self.send(answer, headers, 304, b"")
        if has_ranges and (wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or "")):
            size, (first, last) = len(answer.body), wanted.groups()
            part = range(size)[int(first) : int(last or size) + 1] if first else range(size)[-int(last) :]
            headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{size}"
            return self.send(answer, headers, 206, answer.body[part.start : part.stop])
        if not has_ranges and "gzip" in (self.headers["Accept-Encoding"] or ""):
            return self.send(answer, headers | {"Content-Encoding": "gzip", "ETag": f"W/{etag}"}, body=answer.gzipped)
        return self.send(answer, headers)

    def send(self, answer, headers, status=None, body=None):
        self.seen.status, body = status or answer.status, answer.body if body is None else body
        self.send_response(self.seen.status)
        described = {} if status == 304 else {"Content-Type": answer.type, "Content-Length": len(body)}
        for name, value in (described | headers | answer.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class PyPI(Registry):
    """`add` takes a wheel's `tag`, or `sdist=True`. Without `speaks_json`, it has only the HTML pages."""

    ecosystem, index_path = "pypi", "/simple/"

    def __init__(self, *arguments, speaks_json=True, **options):
        self.speaks_json = speaks_json
        super().__init__(*arguments, **options)

    def normalise(self, name):
        return re.sub(r"[-_.]+", "-", name).lower()

    def metadata(self, file):
        requires = "".join(f"Requires-Dist: {name}{versions}\n" for name, versions in file.requires.items())
        return f"Metadata-Version: 2.2\nName: {file.name}\nVersion: {file.version}\n{requires}"

    def build(self, file, contents, tag="py3-none-any", sdist=False):
        module = self.normalise(file.name).replace("-", "_")
        stem, files = f"{module}-{file.version}", {f"{module}.py": f"version = '{file.version}'\n", **contents}
        if sdist:
            files["PKG-INFO"] = self.metadata(file)
            filename, data = f"{stem}.tar.gz", tarball({f"{stem}/{name}": text for name, text in files.items()})
        else:
            files[f"{stem}.dist-info/METADATA"] = self.metadata(file)
            files[f"{stem}.dist-info/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
            record = f"{stem}.dist-info/RECORD"
            files[record] = "".join(f"{name},,\n" for name in (*files, record))
            filename, data = f"{stem}-{tag}.whl", zipped(files)
        digest = hashlib.blake2b(data, digest_size=32).hexdigest()
        return f"/packages/{digest[:2]}/{digest[2:4]}/{digest[4:]}/{filename}", data

    def document(self, path, accept):
        wants_json = self.speaks_json and PYPI_JSON in accept
        match path.strip("/").split("/"):
            case ["simple"] if wants_json:
                projects = [{"name": name} for name in self.packages]
                return _json({"meta": {"api-version": "1.1"}, "projects": projects}, PYPI_JSON)
            case ["simple"]:
                return self._page([f'<a href="{name}/">{name}</a>' for name in self.packages], accept)
            case ["simple", name] if path != f"/simple/{self.normalise(name)}/":
                return Answer(status=301, headers={"Location": f"{self.index}{self.normalise(name)}/"})
            case ["simple", name] if files := self.packages.get(name):
                if not wants_json:
                    return self._page(map(self._link, files), accept)
                versions = list(dict.fromkeys(file.version for file in files))
                page = {"meta": {"api-version": "1.1"}, "name": name, "versions": versions}
                return _json(page | {"files": [self._entry(file) for file in files]}, PYPI_JSON)
            case ["pypi", name, *version, "json"] if self.speaks_json:
                return self._release(self.packages.get(self.normalise(name), ()), *version)
        return None

    def _entry(self, file):
        entry = {"filename": file.filename, "url": file.url, "hashes": {"sha256": file.sha256}, "size": len(file.data)}
        entry["yanked"] = entry["core-metadata"] = False
        if file.filename.endswith(".whl"):
            entry["core-metadata"] = {"sha256": hashlib.sha256(self.metadata(file).encode()).hexdigest()}
        if date := self.date_of(file, "microseconds"):
            entry["upload-time"] = date
        return entry | file.extra

    def _link(self, file):
        metadata = self._entry(file)["core-metadata"]
        more = f' data-core-metadata="sha256={metadata["sha256"]}"' if metadata else ""
        return f'<a href="{html.escape(file.url)}#sha256={file.sha256}"{more}>{file.filename}</a>'

    def _page(self, links, accept):
        text = "<!DOCTYPE html>\n<html><body>\n" + "".join(f"{link}<br />\n" for link in links) + "</body></html>\n"
        return Answer(text.encode(), PYPI_HTML if self.speaks_json and PYPI_HTML in accept else "text/html")

    def _release(self, files, version=None):
        """The older JSON API, which Poetry reads."""
        releases = defaultdict(list)
        for file in files:
            kind = "bdist_wheel" if file.filename.endswith(".whl") else "sdist"
            entry = {"filename": file.filename, "url": file.url, "digests": {"sha256": file.sha256}, "yanked": False}
            date = self.date_of(file, "microseconds")
            releases[file.version].append(entry | {"packagetype": kind, "upload_time_iso_8601": date})
        if not (chosen := [file for file in files if version in (None, file.version)]):
            return None
        last = chosen[-1]
        info = {"name": last.name, "version": last.version, "summary": "", "requires_python": None, "yanked": False}
        info["requires_dist"] = [name + versions for name, versions in last.requires.items()]
        return _json({"info": info, "urls": releases[last.version]} | ({} if version else {"releases": releases}))


class Npm(Registry):
    """`add` takes the `tag` that moves to the new version. `unpublished` has versions that only `time` still names."""

    ecosystem, index_path = "npm", "/"

    def __init__(self, *arguments, **options):
        self.tags, self.unpublished = defaultdict(dict), defaultdict(dict)
        super().__init__(*arguments, **options)

    def build(self, file, contents, tag="latest"):
        if tag:
            self.tags[file.name][tag] = file.version
        manifest = {"name": file.name, "version": file.version, "dependencies": file.requires}
        files = {"package.json": json.dumps(manifest), "index.js": f"exports.version = '{file.version}'\n", **contents}
        path = f"/{file.name}/-/{file.name.rpartition('/')[2]}-{file.version}.tgz"
        return path, tarball({f"package/{name}": text for name, text in files.items()})

    def document(self, path, accept):
        if path in ("/-/ping", "/-/whoami", "/-/npm/v1/keys", "/-/v1/search"):
            return _json({"username": "someone", "keys": [], "objects": [], "total": 0})
        if asked := re.fullmatch("/-/package/(.*)/dist-tags", path):
            return _json(self.tags[asked[1]]) if asked[1] in self.packages else None
        name, version = re.fullmatch(r"/((?:@[^/]*/)?[^/]*)/?(.*)", path).groups()
        if not (files := self.packages.get(name)):
            return None
        tags, versions = self.tags[name], {file.version: self._manifest(file) for file in files}
        if version:
            manifest = versions.get(tags.get(version, version))
            return manifest and _json(manifest)
        dates = [file.published for file in files if file.published is not None] or [0]
        modified, headers = _iso(max(dates), "milliseconds"), {"Last-Modified": formatdate(max(dates), usegmt=True)}
        document = {"name": name, "dist-tags": tags, "versions": versions}
        if ABBREVIATED in accept:
            return _json(document | {"modified": modified}, ABBREVIATED, headers=headers)
        for manifest in versions.values():
            manifest |= {"_id": f"{name}@{manifest['version']}", "description": "A sample", "main": "index.js"}
        if self.dates:
            times = {version: _iso(moment, "milliseconds") for version, moment in self.unpublished[name].items()}
            times |= {file.version: date for file in files if (date := self.date_of(file, "milliseconds"))}
            document["time"] = {"created": _iso(min(dates), "milliseconds"), "modified": modified, **times}
        return _json({"_id": name, **document, "readme": "A sample"}, headers=headers)

    def _manifest(self, file):
        integrity = f"sha512-{base64.b64encode(hashlib.sha512(file.data).digest()).decode()}"
        dist = {"tarball": file.url, "shasum": hashlib.sha1(file.data).hexdigest(), "integrity": integrity}
        return {"name": file.name, "version": file.version, "dependencies": file.requires, "dist": dist} | file.extra

    def write(self, path, body):
        if path.startswith("/-/npm/v1/security/audits"):
            counts = dict.fromkeys(("info", "low", "moderate", "high", "critical"), 0)
            return _json({"actions": [], "advisories": {}, "muted": [], "metadata": {"vulnerabilities": counts}})
        return _json({}) if path == "/-/npm/v1/security/advisories/bulk" else super().write(path, body)


class Cargo(Registry):
    """`download` is a crate's path. It may have the markers {crate} and {version}, which `config.json` then has too."""

    ecosystem, index_path = "cargo", "/index/"

    def __init__(self, *arguments, download="/crates", **options):
        self.download = download
        super().__init__(*arguments, **options)

    def normalise(self, name):
        return name.lower()

    def build(self, file, contents):
        requires = "".join(f'{name} = "{versions}"\n' for name, versions in file.requires.items())
        manifest = f'[package]\nname = "{file.name}"\nversion = "{file.version}"\n[dependencies]\n{requires}'
        files = {"Cargo.toml": manifest, "src/lib.rs": f'pub const VERSION: &str = "{file.version}";\n', **contents}
        template = self.download if "{" in self.download else self.download + "/{crate}/{version}/download"
        data = tarball({f"{file.name}-{file.version}/{name}": text for name, text in files.items()})
        return template.format(crate=file.name, version=file.version), data

    def page_of(self, name):
        folder = {1: "1", 2: "2", 3: f"3/{name[0]}"}.get(len(name), f"{name[:2]}/{name[2:4]}")
        return f"{self.index_path}{folder}/{name}".lower()

    def document(self, path, accept):
        if path == f"{self.index_path}config.json":
            return _json({"dl": self.files_url + self.download, "api": self.url})
        name = path.rpartition("/")[2]
        if name not in self.packages or path != self.page_of(name):
            return None
        return Answer(b"".join(_json(self._entry(file)).body + b"\n" for file in self.packages[name]), "text/plain")

    def _entry(self, file):
        usual = {"features": [], "optional": False, "default_features": True, "target": None, "kind": "normal"}
        deps = [{"name": name, "req": versions, **usual} for name, versions in file.requires.items()]
        entry = {"name": file.name, "vers": file.version, "deps": deps, "cksum": file.sha256, "features": {}}
        date = self.date_of(file, "seconds")
        return entry | {"yanked": False} | ({"pubtime": date} if date else {}) | file.extra

    def write(self, path, body):
        if path == "/api/v1/crates/new":  # Cargo waits until the index has what it published.
            about = json.loads(body[4 : 4 + int.from_bytes(body[:4], "little")])
            self.add(about["name"], about["vers"], age=0)
        return super().write(path, body)


class Go(Registry):
    """Names are module paths, and versions begin with a v. Only a module's zip counts among the `downloads`."""

    ecosystem, index_path = "go", "/"

    def normalise(self, name):
        return re.sub("[A-Z]", lambda capital: f"!{capital[0].lower()}", name)

    def metadata(self, file):
        requires = "".join(f"require {name} {version}\n" for name, version in file.requires.items())
        return f"module {file.name}\n\ngo 1.19\n{requires}"

    def build(self, file, contents):
        imports = "".join(f'import _ "{name}"\n' for name in file.requires)
        source = f'package {file.name.rpartition("/")[2].lower()}\n\n{imports}const Version = "{file.version}"\n'
        files = {"go.mod": self.metadata(file), "version.go": source, **contents}
        data = zipped({f"{file.name}@{file.version}/{name}": text for name, text in files.items()})
        return f"/{self.normalise(file.name)}/@v/{self.normalise(file.version)}.zip", data

    def document(self, path, accept):
        name, _, asked = path[1:].partition("/@")
        files = self.packages.get(name, ())
        if files and asked == "v/list":
            return Answer("".join(f"{file.version}\n" for file in files).encode(), "text/plain")
        for file in reversed(files):
            if asked in ("latest", f"v/{self.normalise(file.version)}.info"):
                date = self.date_of(file, "seconds")
                return _json({"Version": file.version} | ({"Time": date} if date else {}))
            if asked == f"v/{self.normalise(file.version)}.mod":
                return Answer(self.metadata(file).encode(), "text/plain")
        return None
