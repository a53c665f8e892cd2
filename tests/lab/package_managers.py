"""How a user works with each real package manager, in a small project.

Each is told only where the registry is, and not to retry or to look for updates. The rest comes from `egressgate env`.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.lab.needs import conda_program, need_programs
from tests.lab.process import BIN, clean_environment
from tests.lab.registries import Cargo, Go, Npm, PyPI
from tests.lab.repositories import put

PAGE = "docs/development.md"


@dataclass
class Outcome:
    status: int
    output: str

    @property
    def words(self):
        """The output on one line, without the frames that some clients draw around an error."""
        return " ".join(re.sub("[│├╰─▶]", " ", self.output).split())

    def worked(self):
        assert self.status == 0, self.output
        return self

    def failed(self, *saying):
        assert self.status != 0, self.output
        assert [text for text in saying if text not in self.words] == [], self.output
        return self


class Manager:
    """`lock` resolves afresh and writes the lock file, `sync` installs just that, and `install` is the usual way."""

    made = ()
    """The lock file, and then whatever else an install leaves in the project."""
    awkward_name = "Helper_Kit"
    """A name that is spelled differently in an address."""

    def __init__(self, folder, registry, proxy_settings):
        self.folder, self.home, self.registry = folder / "project", folder / "home", registry
        self.folder.mkdir(parents=True)
        self.home.mkdir()
        self.environment = clean_environment(HOME=self.home, NO_COLOR=1) | proxy_settings | self.settings()

    def run(self, *command):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, cwd=self.folder, env=self.environment, text=True, timeout=120, **pipes)
        return Outcome(done.returncode, done.stdout)

    def __call__(self, arguments, *more):
        return self.run(*self.program(), *arguments.split(), *more)

    def name_of(self, word):
        return word

    def version_of(self, number):
        return number

    def any_version(self):
        return "*"

    def clean(self, keep_lock=False):
        """Leave the project as a fresh clone is. The cache stays."""
        for path in (self.folder / name for name in self.made[keep_lock:]):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def empty_cache(self):
        shutil.rmtree(self.home)
        self.home.mkdir()


class Python(Manager):
    kind = PyPI

    def any_version(self):
        return ""

    def require(self, name, version=None, url=None):
        self.requirement = f"{name} @ {url}" if url else f"{name}=={version}" if version else name
        self.require_each([self.requirement])

    def require_each(self, wanted):
        project = f'name = "mine"\nversion = "1"\nrequires-python = ">=3.12"\ndependencies = {json.dumps([*wanted])}'
        put(self.folder, {"pyproject.toml": f"[project]\n{project}\n{self.tool_settings()}"})

    def tool_settings(self):
        return ""

    def installed(self):
        found = (path.stem.split("-") for path in self.folder.glob(".venv/**/*.dist-info"))
        return dict(found)

    def wheel(self):
        file = self.registry.add("mine", "1")
        (self.folder / "dist").mkdir(exist_ok=True)
        (self.folder / "dist" / file.filename).write_bytes(file.data)


class Pip(Python):
    made = ("pylock.toml", ".venv")

    def program(self):
        return sys.executable, "-m", "pip"

    def settings(self):
        quiet = {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_RETRIES": "0"}
        return quiet | {"PIP_INDEX_URL": self.registry.index}

    def install(self):
        return self("install --target=.venv", self.requirement)

    def lock(self):
        return self("lock", self.requirement)

    def sync(self):
        return self("install --target=.venv --requirement=pylock.toml")


class Uv(Python):
    made = ("uv.lock", ".venv")

    def program(self):
        return (BIN / "uv",)

    def settings(self):
        return {"UV_DEFAULT_INDEX": self.registry.index, "UV_PYTHON": sys.executable, "UV_HTTP_RETRIES": "0"}

    def install(self):
        return self("sync")

    def lock(self):
        return self("lock")

    def sync(self):
        return self("sync --frozen")

    def publish(self):
        self.wheel()
        return self(f"publish --publish-url={self.registry.url}/legacy/ --token=mine --trusted-publishing=never")


class Poetry(Python):
    made = ("poetry.lock", ".venv")

    def program(self):
        return (conda_program("poetry", PAGE, "poetry"),)

    def settings(self):
        upload = {"POETRY_REPOSITORIES_UP_URL": f"{self.registry.url}/legacy/", "POETRY_PYPI_TOKEN_UP": "mine"}
        return upload | {"POETRY_KEYRING_ENABLED": "false", "VIRTUAL_ENV": str(self.folder / ".venv")}

    def tool_settings(self):
        return f'[[tool.poetry.source]]\nname = "lab"\nurl = "{self.registry.index}"\n'

    def __call__(self, *arguments):
        """Left to itself, Poetry takes seconds to make an environment."""
        self.run(BIN / "uv", "venv", "--allow-existing", "--python", sys.executable).worked()
        return super().__call__(*arguments)

    def install(self):
        return self("install --no-root")

    def lock(self):
        return self("lock")

    sync = install

    def publish(self):
        self.wheel()
        return self("publish --repository=up")


class NpmClient(Manager):
    kind, made = Npm, ("package-lock.json", "node_modules")
    awkward_name = "@acme/helper"

    def program(self):
        need_programs("npm")
        return ("npm",)

    def settings(self):
        quiet = {"npm_config_update_notifier": "false", "npm_config_fetch_retries": "0"}
        return quiet | {"npm_config_registry": self.registry.index}

    def require(self, name, version=None, url=None):
        self.require_each({name: url or version or "*"})

    def require_each(self, dependencies):
        manifest = {"name": "mine", "version": "1.0.0", "dependencies": dependencies}
        put(self.folder, {"package.json": json.dumps(manifest)})

    def install(self):
        return self("install")

    def lock(self):
        return self("install --package-lock-only")

    def sync(self):
        return self("ci")

    def installed(self):
        manifests = (json.loads(path.read_text()) for path in self.folder.glob("node_modules/**/package.json"))
        return {manifest["name"]: manifest["version"] for manifest in manifests}

    def give_token(self):
        put(self.folder, {".npmrc": f"{self.registry.index.removeprefix('https:')}:_authToken=mine\n"})

    def publish(self):
        self.give_token()
        return self("publish")


class Pnpm(NpmClient):
    made = ("pnpm-lock.yaml", "node_modules")

    def program(self):
        return (conda_program("pnpm", PAGE, "pnpm"),)

    def settings(self):
        return super().settings() | {"PATH": f"{Path(self.program()[0]).parent}:{os.environ['PATH']}"}

    def lock(self):
        return self("install --lockfile-only")

    def sync(self):
        return self("install --frozen-lockfile")


class CargoClient(Manager):
    kind, made = Cargo, ("Cargo.lock", "vendor")

    def program(self):
        need_programs("cargo")
        return ("cargo",)

    def settings(self):
        lab = {"CARGO_REGISTRIES_LAB_INDEX": f"sparse+{self.registry.index}", "CARGO_REGISTRIES_LAB_TOKEN": "mine"}
        return lab | {
            "RUSTUP_HOME": os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup")),
            "CARGO_NET_RETRY": "0",
        }

    def require(self, name, version=None):
        wanted = f'{name} = {{version = "{f"={version}" if version else ">=1"}", registry = "lab"}}'
        manifest = f'[package]\nname = "mine"\nversion = "1.0.0"\nedition = "2021"\n[dependencies]\n{wanted}\n'
        put(self.folder, {"Cargo.toml": manifest, "src/lib.rs": ""})

    def install(self):
        return self("vendor --versioned-dirs")

    def lock(self):
        return self("generate-lockfile")

    def sync(self):
        return self("vendor --versioned-dirs --locked")

    def installed(self):
        return dict(path.name.rsplit("-", 1) for path in self.folder.glob("vendor/*"))

    def publish(self):
        return self("publish --registry=lab --no-verify --allow-dirty")


class GoClient(Manager):
    kind, made = Go, ("go.sum", "go.mod", "vendor")

    def program(self):
        need_programs("go")
        return ("go",)

    def settings(self):
        return {"GOPROXY": self.registry.index, "GOSUMDB": "off", "GOFLAGS": "-modcacherw", "GOTOOLCHAIN": "local"}

    def name_of(self, word):
        return f"code.test/Acme/{word}"

    def version_of(self, number):
        return f"v{number}"

    def any_version(self):
        return "v1.0.0"

    def require(self, name, version=None):
        self.pin = f"require {name} {version}\n" if version else ""
        put(self.folder, {"mine.go": f'package mine\n\nimport _ "{name}"\n'})

    def clean(self, keep_lock=False):
        super().clean(keep_lock * 2)  # Its lock is both files.

    def install(self):
        locked = self.lock()
        return locked if locked.status else self.sync()

    def lock(self):
        put(self.folder, {"go.mod": f"module mine\n\ngo 1.19\n{self.pin}"})
        return self("mod tidy")

    def sync(self):
        return self("mod vendor")

    def installed(self):
        listed = "".join(path.read_text() for path in self.folder.glob("vendor/modules.txt"))
        return dict(re.findall(r"^# (\S+) (\S+)$", listed, re.MULTILINE))


MANAGERS = {
    "pip": Pip,
    "uv": Uv,
    "poetry": Poetry,
    "npm": NpmClient,
    "pnpm": Pnpm,
    "cargo": CargoClient,
    "go": GoClient,
}
