"""A client's settings: variables, and a folder of files for the programs that variables do not reach."""

import shlex
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path, PurePath
from urllib.parse import quote, urlsplit

import msgspec

from egressgate.netpolicy.admin_client import AdminClient
from egressgate.proxy.common.certificates import split_bundle
from egressgate.proxy.common.errors import SetupError, trying_to
from egressgate.proxy.common.state import write_public
from egressgate.proxy.net.endpoints import Endpoint
from egressgate.proxy.policy.needs import ClientNeeds

MOUNT_POINT = PurePath("/etc/egressgate")
APT_FILE, APT_MOUNT_POINT = "apt.conf", PurePath("/etc/apt/apt.conf.d/90egressgate")
_BUNDLE, _TRUST_STORE, _WGETRC, _CONNECT = "ca-bundle.pem", "truststore.p12", "wgetrc", "connect.sh"
_GIT_CONFIG = "gitconfig"
RESOLVERS_FILE = "resolv.conf"
_RESOLVERS = "nameserver 127.0.0.11\nnameserver {stub}\noptions ndots:0\n"
"""For a container. Docker's resolver knows other containers, but in some releases passes nothing on to the stub."""
_UV_CONFIG, _NPM_CONFIG, _CARGO_CONFIG = "uv/uv.toml", "npmrc", "cargo.toml"
_NSS_DATABASE, _NSS_MODULES = "cert9.db", "pkcs11.txt"
# This has no ranges, wildcards or suffixes, because clients disagree on those. Traffic that skips the proxy is dropped
# with no explanation.
_LOOPBACK = "localhost,127.0.0.1,::1"
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "NPM_CONFIG_CAFILE",
    "CARGO_HTTP_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "AWS_CA_BUNDLE",
)


def proxy_variables(url: str) -> dict[str, str]:
    variables = {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": _LOOPBACK}
    return variables | {name.lower(): value for name, value in variables.items()}


def ask_needs(admin: AdminClient, agent: str | None) -> ClientNeeds:
    return msgspec.convert(admin.get("sandbox", **({"agent": agent} if agent else {})), ClientNeeds)


@dataclass(frozen=True)
class Kit:
    proxy: Endpoint
    needs: ClientNeeds = field(default_factory=ClientNeeds)
    login: tuple[str, str] | None = field(default=None, repr=False)
    """An agent and its token."""
    folder: PurePath = MOUNT_POINT
    """Where the client finds the files."""
    git_config: bytes = b""
    """Settings that take the place of git's system-wide ones."""
    uv_index: str | None = None
    """Python's index as a lock file of uv's spells it. Otherwise uv gets it with no last slash, as is usual."""

    def __post_init__(self) -> None:
        if not str(self.folder).isprintable() or set(str(self.folder)) & set("\"'$#%\\`"):
            raise SetupError(f"Programs disagree on how to quote {str(self.folder)!r}. Choose another with --files.")

    @property
    def url(self) -> str:
        login = ":".join(quote(part, safe="") for part in self.login) + "@" if self.login else ""
        return f"http://{login}{self.proxy}"

    @property
    def variables(self) -> dict[str, str]:
        variables = self.needs.placeholders | proxy_variables(self.url)
        variables |= {
            "NODE_USE_ENV_PROXY": "1",
            "JAVA_TOOL_OPTIONS": " ".join(map(shlex.quote, self._java_options())),
            "APT_CONFIG": str(self.folder / APT_FILE),
            "GIT_SSH_COMMAND": f"ssh -o 'ProxyCommand={self._proxy_command}'",
        }
        if self.needs.ca_bundle:
            variables |= dict.fromkeys(_BUNDLE_VARIABLES, str(self.folder / _BUNDLE))
            variables["WGETRC"] = str(self.folder / _WGETRC)
        if self.git_config:
            variables["GIT_CONFIG_SYSTEM"] = str(self.folder / _GIT_CONFIG)
        return variables | self._index_variables

    @property
    def mounts(self) -> dict[str, str]:
        """Map names in the kit's folder to where a sandbox mounts them read-only, relative to its home.

        Each is a file, and the sandbox must be able to write to the folder around it.
        """
        return {_NSS_MODULES: f".pki/nssdb/{_NSS_MODULES}"} if self.needs.ca_bundle else {}

    @property
    def root_mounts(self) -> dict[str, str]:
        """Map names in the kit's folder to their whole paths in a sandbox. No variable moves Cargo's usual index."""
        return {_CARGO_CONFIG: "/.cargo/config.toml"} if "cargo" in self.needs.indexes else {}

    @property
    def nss_module(self) -> str:
        """Return the entry for NSS's list of modules that adds the kit's roots.

        Chromium refuses a database of its own that it cannot write, so the kit's is loaded as a second one.
        """
        if not self.needs.ca_bundle:
            return ""
        parameters = f"configdir='sql:{self.folder}' tokenDescription=egressgate flags=readOnly,noKeyDB"
        return f"library=libsoftokn3.so\nname=egressgate\nparameters={parameters}\n\n"

    @property
    def apt_conf(self) -> str:
        """Return apt's settings. They go in apt's own folder, because sudo clears the variables."""
        settings = {"http::Proxy": self.url, "https::Proxy": self.url}
        settings |= {"https::CaInfo": str(self.folder / _BUNDLE)} if self.needs.ca_bundle else {}
        return "".join(f'Acquire::{name} "{value}";\n' for name, value in settings.items())

    @property
    def ssh_config(self) -> str:
        return f"Host * !localhost !127.0.0.1 !::1\n    ProxyCommand {self._proxy_command}\n"

    @property
    def contents(self) -> dict[str, bytes]:
        """Return the files of the kit's folder, by name."""
        contents = {
            APT_FILE: self.apt_conf.encode(),
            RESOLVERS_FILE: _RESOLVERS.format(stub=self.proxy.host).encode(),
            "ssh_config": self.ssh_config.encode(),
            _CONNECT: files(__package__).joinpath(_CONNECT).read_bytes(),
            **{name: text.encode() for name, text in self._index_files.items()},
        }
        if self.git_config:
            contents[_GIT_CONFIG] = self.git_config
        if bundle := self.needs.ca_bundle:
            from egressgate.netpolicy.clients.trust_stores import certificate_database, trust_store  # SQLite is slow.

            roots = split_bundle(bundle.encode())
            contents[_BUNDLE], contents[_TRUST_STORE] = bundle.encode(), trust_store(roots)
            contents[_NSS_DATABASE], contents[_NSS_MODULES] = certificate_database(roots), self.nss_module.encode()
            contents[_WGETRC] = f"ca_certificate = {self.folder / _BUNDLE}\n".encode()
        return contents

    def write(self, folder: Path) -> None:
        """Write the files so that any user can read them, but for a login that is not inside a private folder."""
        contents = self.contents
        with trying_to(f"make {folder}", "Choose another with --files."):
            around = (each for each in folder.resolve().parents if each.exists())
            is_exposed = self.login and all(each.stat().st_mode & 0o011 for each in around)
            modes = {name: 0o600 if is_exposed and name == APT_FILE else 0o644 for name in contents}
            if folder.is_dir():
                for name, data in contents.items():
                    _make_parent(folder, name)
                    write_public(folder / name, data, modes[name])
            else:
                _make_folder(folder, contents, modes)

    @property
    def _index_variables(self) -> dict[str, str]:
        """Where a project can choose an index of its own, ours is in the system-wide settings, and so gives way."""
        indexes = self.needs.indexes
        variables: dict[str, str] = {}
        if index := indexes.get("pypi"):
            variables |= {"PIP_INDEX_URL": index, "XDG_CONFIG_DIRS": f"{self.folder}:/etc/xdg"}
            if index.startswith("http:"):
                variables["PIP_TRUSTED_HOST"] = urlsplit(index).netloc
        if "npm" in indexes:
            variables["NPM_CONFIG_GLOBALCONFIG"] = str(self.folder / _NPM_CONFIG)
        if index := indexes.get("go"):
            variables["GOPROXY"] = index.removesuffix("/").replace(",", "%2C")
        return variables

    @property
    def _index_files(self) -> dict[str, str]:
        """A policy's `index` has no character that these formats would need to escape."""
        indexes, texts = self.needs.indexes, {}
        if index := indexes.get("pypi"):
            texts[_UV_CONFIG] = f'index-url = "{self.uv_index or index.removesuffix("/")}"\n'
        if index := indexes.get("npm"):
            texts[_NPM_CONFIG] = f"registry={index}\n"
        if index := indexes.get("cargo"):  # As a second `source`, Cargo would refuse the URL of its usual index.
            texts[_CARGO_CONFIG] = (
                f'source.crates-io.replace-with = "egressgate"\nregistries.egressgate.index = "sparse+{index}"\n'
            )
        return texts

    @property
    def _proxy_command(self) -> str:
        return f'sh "{self.folder / _CONNECT}" %h %p'

    def _java_options(self) -> list[str]:
        """Return the JVM's options. It reads no proxy variable and sends no login, so its token needs an --address."""
        place = {"proxyHost": self.proxy.host, "proxyPort": self.proxy.port}
        options = [f"-D{scheme}.{name}={value}" for scheme in ("http", "https") for name, value in place.items()]
        options.append("-Daether.connector.http.useSystemProperties=true")  # Maven 3.9 ignores the others without it.
        if self.needs.ca_bundle:
            options.append(f"-Djavax.net.ssl.trustStore={self.folder / _TRUST_STORE}")
        return options


def _make_folder(folder: Path, contents: dict[str, bytes], modes: dict[str, int]) -> None:
    """Write a new folder. Nobody reads it yet, so a sandbox's start need not wait for the disk."""
    folder.mkdir(parents=True)
    folder.chmod(0o755)
    for name, data in contents.items():
        _make_parent(folder, name)
        (folder / name).touch(0o600)
        (folder / name).write_bytes(data)
        (folder / name).chmod(modes[name])


def _make_parent(folder: Path, name: str) -> None:
    if (parent := (folder / name).parent) != folder:
        parent.mkdir(exist_ok=True)
        parent.chmod(0o755)
