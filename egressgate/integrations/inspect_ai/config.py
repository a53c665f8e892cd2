"""A task's sandbox settings, as an object or as a YAML file."""

from pathlib import Path
from typing import Annotated, Literal, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ValidationError

from egressgate import Sandbox
from egressgate.integrations.common import LIFETIME
from egressgate.netpolicy.sandbox.workspace.mounts import Mode, split_mode
from egressgate.proxy.common.errors import SetupError

CONFIG_FILE = "egressgate.inspect.yaml"
_PATHS = ("workspace", "output", "policy", "state_dir", "admin_token_file")

type _OneOrMore[T] = Annotated[
    tuple[T, ...], BeforeValidator(lambda given: [given] if isinstance(given, str | int) else given)
]


class EgressgateConfig(BaseModel, frozen=True, extra="forbid"):
    """The keywords of `Sandbox`, whose own defaults hold for those left out, and `show_refusals`."""

    backend: Literal["docker", "process"] | None = None
    image: str | None = None
    agent: str | None = None
    principal: str | None = None
    only_hosts: _OneOrMore[str] | None = None
    taints: _OneOrMore[str] | None = None
    env: dict[str, str] | None = None
    workspace: Path | None = None
    writable_workspace: bool | None = None
    workspace_mode: Literal["ro", "rw", "review", "direct"] | None = None
    hide: _OneOrMore[str] | None = None
    harmless: _OneOrMore[str] | None = None
    mounts: _OneOrMore[str] | None = None
    publish: _OneOrMore[str | int] | None = None
    output: Path | None = None
    home: str | None = None
    host_tools: bool | None = None
    programs: _OneOrMore[str] | None = None
    timeout: float | str = LIFETIME
    cpus: float | None = None
    memory: int | str | None = None
    pids: int | None = None
    network: str | None = None
    runtime: str | None = None
    policy: Path | None = None
    state_dir: Path | None = None
    admin: str | None = None
    admin_token_file: Path | None = None
    show_refusals: bool = True
    """Whether a command's refusals are added to its standard error, for the model. The log has them either way."""

    def __hash__(self) -> int:
        """Inspect keeps configurations in sets, and the hash that pydantic makes fails on `env`."""
        return hash(self.model_dump_json(exclude={"env"}))

    @classmethod
    def of(cls, config: BaseModel | str | None) -> Self:
        """Return the settings for what a task gave as its sandbox's configuration."""
        if config is None:
            return cls()
        if isinstance(config, str):
            return cls._read(Path(config).absolute())
        if not isinstance(config, cls):
            raise SetupError(f"An egressgate sandbox takes an {cls.__name__} or a file, not {type(config).__name__}.")
        return config

    def sandbox(self) -> Sandbox:
        return Sandbox(**self.model_dump(exclude={"show_refusals"}, exclude_none=True))

    @classmethod
    def _read(cls, file: Path) -> Self:
        try:
            config = cls.model_validate(yaml.safe_load(file.read_bytes()) or {})._relative_to(file.parent)
        except ValidationError as error:
            problems = [": ".join([*map(str, problem["loc"][:1]), problem["msg"]]) for problem in error.errors()]
            known = ", ".join(cls.model_fields)
            raise SetupError(f"Cannot use {file}: {'; '.join(problems)}. The settings are {known}.") from None
        except (OSError, yaml.YAMLError) as error:
            raise SetupError(f"Cannot read the sandbox's settings from {file}: {error}") from None
        # The file is read for each sample, so one sample could otherwise choose the mounts of the next.
        for folder in config._writable_folders():
            if any(place.resolve().is_relative_to(folder.resolve()) for place in (file, *file.parents)):
                raise SetupError(f"A sandbox could change its own settings in {file}. Move that out of {folder}.")
        return config

    def _relative_to(self, folder: Path) -> Self:
        paths = {name: folder / path for name in _PATHS if (path := getattr(self, name))}
        mounts = [mount.partition(":") for mount in self.mounts or ()]
        return self.model_copy(
            update=paths | {"mounts": tuple(f"{folder / source}{colon}{rest}" for source, colon, rest in mounts)}
        )

    def _writable_folders(self) -> list[Path]:
        mounted = [Path(mount.partition(":")[0]) for mount in self.mounts or () if _is_writable(mount)]
        is_writable = self.workspace_mode != "ro" if self.workspace_mode else self.writable_workspace
        output = self.output and Path(split_mode(str(self.output), Mode.RW)[0])
        return [*filter(None, (self.workspace if is_writable else None, output)), *mounted]


def _is_writable(mount: str) -> bool:
    return split_mode(mount, Mode.READ_ONLY)[1] is not Mode.READ_ONLY
