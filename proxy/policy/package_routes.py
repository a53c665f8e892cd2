"""Which requests are a package registry's reads, and which package, version and file each is for.

The name that is judged must be the name that the registry serves. So a request has no route if it has a query, a body
or a path that origins could read in two ways, or if its file could belong to either of two packages.

Pages are under the rule's index. Files may be on any of the rule's hosts and under any prefix, but one whose address
is unusual is known by that address, so that it cannot borrow the name and the date of a file that the index lists.
"""

import re
from enum import StrEnum, auto
from functools import lru_cache
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from egressgate.proxy.policy.destination import Destination, parse_destination
from egressgate.proxy.policy.ecosystems import Ecosystem, normalise, version_key
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.request_rules import HttpRequest

_MAX_PATH = 1024
_HARMLESS_ESCAPE = re.compile(r"%(?:21|2[Bb]|40|7[Ee])")
_ESCAPED_SCOPE = re.compile(r"((?:\A|/)@[\w.~!-]+)%2[Ff]", re.ASCII)
_PLAIN = re.compile(r"(?:[\w.~@+!-]++(?<![.!])(?:/|\Z))*+", re.ASCII)
"""No segment ends in a dot, which Windows drops, or in `!`, after which Artifactory looks inside an archive."""
_ARCHIVE = r"\.(?:zip|tar|tgz|tbz|txz|tar\.(?:gz|bz2|xz))"
_FILE_AS_FOLDER = re.compile(rf"(?:{_ARCHIVE}|\.whl|\.crate|\.metadata)/", re.IGNORECASE)
"""An origin may serve that file, and ignore what follows."""
_OF_NPM_OR_GO = re.compile(r"(?:\A|/)(?:@|-/[^/]*\Z)")
"""One host may have the files of several ecosystems, and npm's `a-1.0.0.tgz` is also the name of an sdist."""
_SEMVER = r"\d++\.\d++\.\d[\w.+-]*"

_WHEEL = re.compile(r"([^-]+)-([^-]+)(?:-\d[^-]*)?(?:-[^-]+){3}\.whl")
_SDIST = re.compile(rf"(.+){_ARCHIVE}")
_PYPI_JSON = re.compile(r"pypi/([^/]+)(?:/([^/]+))?/json/?")

_NPM_NAME = r"(?P<name>(?P<scope>@[^/@]+/)?(?P<base>(?(scope)|(?![_.]|-/))[^/@]+))"
_NPM_DOCUMENT = re.compile(rf"{_NPM_NAME}(?:/(?P<tag>[^/@-][^/@]*))?/?")
_NPM_TAGS = re.compile(rf"-/package/{_NPM_NAME}/dist-tags")
_NPM_ATTESTATIONS = re.compile(rf"-/npm/v1/attestations/{_NPM_NAME}@(?P<version>{_SEMVER})")
_NPM_TARBALL = re.compile(
    rf"(?P<prefix>(?:[^/@-][^/]*/)*?){_NPM_NAME}/-/(?P=scope)?(?P=base)-(?P<version>{_SEMVER})\.tgz"
)
_GITHUB_TARBALL = re.compile(rf"(?P<prefix>)download/(?=@){_NPM_NAME}/(?P<version>{_SEMVER})/[0-9a-f]{{40,128}}")
_NPM_AUDITS = {f"-/npm/v1/security/{route}" for route in ("advisories/bulk", "audits/quick", "audits")}

_CRATE_FILES = [
    re.compile(rf"(?P<prefix>(?:(?!{_SEMVER}/)[^/]+/)*?){form}".format(r"(?P<name>[\w-]+)", f"(?P<version>{_SEMVER})"))
    for form in (
        r"{0}/{1}/(?P=name)-(?P=version)\.crate",
        r"{0}/{1}/(?:download|[0-9a-f]{{64}}(?:\.crate)?)",
        r"{0}/(?P=name)-{1}\.crate",
        r"{0}-{1}\.crate",
        r"{0}/{1}\.crate",
    )
]
"""What `dl` makes of a crate and its version, with or without a template."""

_GO_MODULE = r"(?P<module>[^/@.A-Z]++\.[^@A-Z]+)"
_GO_PAGE = re.compile(rf"{_GO_MODULE}/@(?:v/list|latest)")
_GO_FILE = re.compile(rf"(?P<prefix>(?:[^/@.]+/)*){_GO_MODULE}/@v/(?P<version>[^/@A-Z]+)\.(?P<form>info|mod|zip)")
_GO_VERSION = re.compile(r"v(?:(?:0|[1-9]\d*)\.){2}(?:0|[1-9]\d*)(?:-[0-9A-Za-z.-]+)?(?:\+incompatible)?")
_SUMDB = re.compile(
    r"(?P<prefix>sumdb/[a-z0-9.-]+/)?"
    r"(?:supported|latest|tile/\d/(?:\d{1,2}|data)/(?:x\d{3}/){0,4}\d{3}(?:\.p/\d{1,3})?"
    rf"|lookup/{_GO_MODULE}@v{_SEMVER}(?:![a-z][\w.+-]*)*)"
)


class RouteKind(StrEnum):
    INDEX = auto()
    """A page of a package's releases. Its name is judged, and the answer is filtered."""
    VERSION = auto()
    """A description of one release or file, which is judged as its download is."""
    DOWNLOAD = auto()
    AUDIT = auto()
    READ = auto()
    """Any other read. Its name is judged, if it has one."""


class PackageRoute(Struct, frozen=True):
    kind: RouteKind
    name: str | None = None
    """Normalised."""
    version: str | None = None
    file: str | None = None
    key: str | None = None
    """What its date is found under, in its page: a version, a file's name, or a path."""
    page: str | None = None
    """The path, on the index's host, of the page that has its date. For an index, it is the page to answer from."""
    part: str | None = None
    """What is asked for in place of the usual page: an npm tag, `ALL_TAGS`, or the `JSON_API` of PyPI or Go."""
    must_be_listed: bool = False
    """Whether only its page can show that the file is this registry's, since its address is unusual."""


ALL_TAGS, JSON_API = "*", "/json"


def route_of(rule: PackagesRule, destination: Destination, request: HttpRequest) -> PackageRoute | None:
    """Return what a request is for, or None if it is not one of the registry's reads."""
    if request.overrides:
        return None
    registry = registry_of(rule.ecosystem, rule.index)
    if request.method in ("GET", "HEAD") and not request.has_body:
        return registry.route(destination, request.target)
    if request.method == "POST" and rule.audit and destination == registry.destination:
        is_audit = request.target.startswith(registry.index) and request.target[len(registry.index) :] in _NPM_AUDITS
        return PackageRoute(RouteKind.AUDIT) if is_audit else None
    return None


class Registry:
    """The addresses of one registry. The methods of its kinds raise ValueError for what is no name or version."""

    ecosystem: Ecosystem

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.origin = f"{parts.scheme}://{parts.netloc}"
        self.destination = parse_destination(parts.netloc, 80 if parts.scheme == "http" else 443)
        self.root = self.index = parts.path.rstrip("/") + "/"
        """The root is the folder of the whole repository. Its host may have other people's beside it."""

    def route(self, destination: Destination, target: str) -> PackageRoute | None:
        """Return what a GET is for."""
        is_home = destination == self.destination
        is_inside = is_home and target.startswith(self.root)
        # The operator wrote the root, so only what follows it needs to be plain.
        path = target[len(self.root) if is_inside else 1 :]
        if "%" in path:
            path = _HARMLESS_ESCAPE.sub(lambda escape: unquote(escape[0]), path)
            if self.ecosystem is Ecosystem.NPM:
                path = _ESCAPED_SCOPE.sub(r"\1/", path)
        if not target.startswith("/") or len(path) > _MAX_PATH or not _PLAIN.fullmatch(path):
            return None
        try:
            return (self._page(path) if is_inside else None) or self._file(path, is_home, is_inside)
        except ValueError:
            return None

    def _page(self, path: str) -> PackageRoute | None:
        """Return the route of what only the index itself serves. The path starts after the root."""
        raise NotImplementedError

    def _file(self, path: str, is_home: bool, is_inside: bool) -> PackageRoute | None:
        """The path starts after the root if it is inside that, and otherwise after the first slash."""
        raise NotImplementedError

    def _address(self, path: str, is_inside: bool) -> str:
        return (self.root if is_inside else "/") + path

    def _checked(self, version: str) -> str:
        if not _is_version(self.ecosystem, version):
            raise ValueError("it is not a version")
        return version


class _PyPI(Registry):
    ecosystem = Ecosystem.PYPI

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.root = re.sub(r"(?<=/)\+?simple/\Z", "", self.index)
        self._simple = self.index[len(self.root) :]

    def _page(self, path: str) -> PackageRoute | None:
        if match := _PYPI_JSON.fullmatch(path):
            name = normalise(self.ecosystem, match[1])
            version = f"{self._checked(match[2])}/" if match[2] else ""
            return PackageRoute(RouteKind.INDEX, name, page=f"{self.root}pypi/{name}/{version}json", part=JSON_API)
        spelling = path[len(self._simple) :].removesuffix("/")
        if not path.startswith(self._simple) or "/" in spelling or _FILE_AS_FOLDER.search(spelling + "/"):
            return None
        name = normalise(self.ecosystem, spelling)
        # Without its slash a page's relative links would lead elsewhere, so the registry is left to redirect.
        return PackageRoute(RouteKind.INDEX, name, page=self.index + name + "/" * path.endswith("/"))

    def _file(self, path: str, is_home: bool, is_inside: bool) -> PackageRoute | None:
        kind = RouteKind.VERSION if path.endswith(".metadata") else RouteKind.DOWNLOAD
        path = path.removesuffix(".metadata")
        *folders, file = path.split("/")
        release = _wheel_release(file) or _sdist_release(file)
        if release is None or _FILE_AS_FOLDER.search(path) or _OF_NPM_OR_GO.search(path):
            return None
        name, version = release
        # Many registries keep a file in NAME/VERSION/, or beside its page. Those folders must then agree with it.
        is_usual = is_inside or not is_home
        if len(folders) > 1 and "." in folders[-1] and _is_version(self.ecosystem, folders[-1]):
            is_usual &= _pypi_release(folders[-2], folders[-1]) == release
        elif is_inside and folders and path.startswith(self._simple):
            is_usual &= _pypi_release(folders[-1], version) == release
        key = file if is_usual else self._address(path, is_inside)
        return PackageRoute(kind, name, version, file, key, f"{self.index}{name}/", must_be_listed=not is_usual)


class _Npm(Registry):
    ecosystem = Ecosystem.NPM

    def _page(self, path: str) -> PackageRoute | None:
        if path == "-/npm/v1/keys":
            return PackageRoute(RouteKind.READ)
        if match := _NPM_ATTESTATIONS.fullmatch(path):
            return self._release(RouteKind.VERSION, match["name"], match["version"])
        if match := _NPM_TAGS.fullmatch(path):
            part = ALL_TAGS
        elif match := _NPM_DOCUMENT.fullmatch(path):
            part = match["tag"]
        else:
            return None
        if part and re.fullmatch(_SEMVER, part):
            return self._release(RouteKind.VERSION, match["name"], part)
        name = normalise(self.ecosystem, match["name"])
        return PackageRoute(RouteKind.INDEX, name, page=self._page_of(match["name"]), part=part)

    def _file(self, path: str, is_home: bool, is_inside: bool) -> PackageRoute | None:
        match = _NPM_TARBALL.fullmatch(path) or _GITHUB_TARBALL.fullmatch(path)
        if match is None or _FILE_AS_FOLDER.search(match["prefix"]):
            return None
        is_usual = not is_home or (is_inside and not match["prefix"])
        address = None if is_usual else self._address(path, is_inside)
        return self._release(RouteKind.DOWNLOAD, match["name"], match["version"], path.rpartition("/")[2], address)

    def _release(
        self, kind: RouteKind, spelling: str, version: str, file: str | None = None, address: str | None = None
    ) -> PackageRoute:
        name, page = normalise(self.ecosystem, spelling), self._page_of(spelling)
        key = address or version
        return PackageRoute(kind, name, self._checked(version), file, key, page, must_be_listed=bool(address))

    def _page_of(self, spelling: str) -> str:
        return self.index + spelling.replace("/", "%2f")


class _Cargo(Registry):
    ecosystem = Ecosystem.CARGO

    def _page(self, path: str) -> PackageRoute | None:
        if path == "config.json":
            return PackageRoute(RouteKind.READ)
        spelling = path.rpartition("/")[2]
        if path != _crate_folder(spelling) + spelling.lower():
            return None
        return PackageRoute(RouteKind.INDEX, normalise(self.ecosystem, spelling), page=self.index + path)

    def _file(self, path: str, is_home: bool, is_inside: bool) -> PackageRoute | None:
        match = next(filter(None, (form.fullmatch(path) for form in _CRATE_FILES)), None)
        if match is None or _FILE_AS_FOLDER.search(path) or _OF_NPM_OR_GO.search(path):
            return None
        spelling, version = match["name"], self._checked(match["version"])
        folder = _crate_folder(spelling)
        _, crates, between = f"/{match['prefix']}".lower().rpartition("/crates/")
        if crates and between not in ("", folder):  # The registry would take that for the crate.
            return None
        name, page = normalise(self.ecosystem, spelling), self.index + folder + spelling.lower()
        # A page has no addresses, but it does show that the crate is not only another repository's on this host.
        repository, file = re.sub(r"(?<=/)index/\Z", "", self.index), f"{spelling}-{version}.crate"
        is_outside = is_home and not self._address(path, is_inside).startswith(repository)
        return PackageRoute(RouteKind.DOWNLOAD, name, version, file, version, page, must_be_listed=is_outside)


class _Go(Registry):
    ecosystem = Ecosystem.GO

    def _page(self, path: str) -> PackageRoute | None:
        if match := _GO_PAGE.fullmatch(path):
            part = JSON_API if path.endswith("/@latest") else None
            return PackageRoute(RouteKind.INDEX, self._module(match), page=self.index + path, part=part)
        return None

    def _file(self, path: str, is_home: bool, is_inside: bool) -> PackageRoute | None:
        if is_home and not is_inside:
            return None
        match = _SUMDB.fullmatch(path)
        if match and bool(match["prefix"]) == is_home:  # The database is behind the proxy, or on a host of its own.
            return PackageRoute(RouteKind.READ, self._module(match) if match["module"] else None)
        match = _GO_FILE.fullmatch(path)
        if match is None or (is_home and match["prefix"]):
            return None
        name, form = self._module(match), match["form"]
        version = re.sub(r"!([a-z])", lambda escape: escape[1].upper(), match["version"])
        if not _GO_VERSION.fullmatch(version):
            # `.info` turns a branch or a commit into a version. A zip of one would be of a version that is not known.
            return PackageRoute(RouteKind.READ, name) if form == "info" else None
        if form == "mod":  # It has no code, and go reads those of the versions that it passes over.
            return PackageRoute(RouteKind.READ, name)
        kind = RouteKind.DOWNLOAD if form == "zip" else RouteKind.VERSION
        page = f"{self.index}{match['module']}/@v/list"
        return PackageRoute(kind, name, self._checked(version), f"{version}.{form}", version, page)

    def _module(self, match: re.Match[str]) -> str:
        return normalise(self.ecosystem, match["module"])


@lru_cache(maxsize=1024)
def registry_of(ecosystem: Ecosystem, index: str) -> Registry:
    return next(kind for kind in (_PyPI, _Npm, _Cargo, _Go) if kind.ecosystem == ecosystem)(index)


def _is_version(ecosystem: Ecosystem, text: str) -> bool:
    return version_key(ecosystem, text) is not None


@lru_cache(maxsize=1024)
def _pypi_release(name: str, version: str) -> tuple[str, str] | None:
    try:
        return (normalise(Ecosystem.PYPI, name), version) if _is_version(Ecosystem.PYPI, version) else None
    except ValueError:
        return None


def _wheel_release(file: str) -> tuple[str, str] | None:
    match = _WHEEL.fullmatch(file)
    return _pypi_release(match[1], match[2]) if match else None


def _sdist_release(file: str) -> tuple[str, str] | None:
    """An old sdist may have hyphens in its name and in its version. `a-1-2` is release 2 of `a-1`, or 1-2 of `a`."""
    if not (match := _SDIST.fullmatch(file)):
        return None
    stem = match[1]
    splits = (_pypi_release(stem[: cut.start()], stem[cut.end() :]) for cut in re.finditer(r"-(?=[vV]?\d)", stem))
    releases = list(filter(None, splits))
    return releases[0] if len(releases) == 1 else None


def _crate_folder(name: str) -> str:
    name = name.lower()
    return {1: "1/", 2: "2/", 3: f"3/{name[:1]}/"}.get(len(name), f"{name[:2]}/{name[2:4]}/")
