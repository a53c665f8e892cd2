"""A build hook that keeps the addon's path from release 0.1.0 working after an upgrade.

That release's `addon-path` printed SITE-PACKAGES/proxy/script/egressgate_addon.py, and people have it in their service
files. The wheel installs that one file from its data folder, whose name includes the version. With no `__init__.py`
the folder is only a namespace, so any real module or package named `proxy` is imported in preference to it.
"""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class OldAddonPath(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":  # A checkout still has the file at its old path.
            addon = Path(__file__).with_name("egressgate_addon.py")
            data_folder = f"{self.metadata.name}-{self.metadata.version}.data"
            build_data["force_include"][str(addon)] = f"{data_folder}/purelib/proxy/script/{addon.name}"
