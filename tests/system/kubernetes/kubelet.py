"""Running a pod's container as a plain process, with the arguments, variables and files that a kubelet gives it."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.lab.process import clean_environment
from tests.system.kubernetes.manifests import container


def project(folder, files, mode=0o644):
    """Fill or update a volume: each file is a link through `..data`, and one rename swaps them all."""
    data, version = folder / "..data", Path(tempfile.mkdtemp(prefix="..", dir=folder))
    previous = data.resolve() if data.exists() else None
    for name, text in files.items():
        (version / name).write_text(text)
        (version / name).chmod(mode)
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").replace(data)
    for name in files:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    if previous:
        shutil.rmtree(previous)


class Container:
    """A container whose volumes are under `root`. Only the paths that lead into them are changed."""

    def __init__(self, pod, root, sources, spec=None):
        """`sources` has the contents of each ConfigMap and Secret, by name."""
        self.root, self._pod, self._spec, self._sources = root, pod, spec or container(pod), sources
        self._mounts = {mount["name"]: mount["mountPath"] for mount in self._spec["volumeMounts"]}
        self.ports = {port["name"]: port["containerPort"] for port in self._spec.get("ports", [])}
        for volume in pod["spec"]["volumes"]:
            if volume["name"] in self._mounts:
                self._mount(volume)
        self.environment = {}
        for variable in self._spec["env"]:
            self.environment[variable["name"]] = self._value(variable)

    def volume(self, name):
        return self.root / self._mounts[name].lstrip("/")

    def start(self, stack, executable):
        """`executable` stands for the image's entry point, or for the first word of `command`."""
        arguments = map(self._expand, [*self._spec.get("command", [])[1:], *self._spec.get("args", [])])
        environment = clean_environment(**self.environment)
        with self._stream("stdout").open("wb") as stdout, self._stream("stderr").open("wb") as stderr:
            self.process = subprocess.Popen(
                [executable, *arguments], cwd=self.root, env=environment, stdout=stdout, stderr=stderr
            )
        stack.enter_context(self.process)
        stack.callback(self.process.kill)
        return self

    @property
    def stdout(self):
        return self._stream("stdout").read_text()

    @property
    def output(self):
        return self.stdout + self._stream("stderr").read_text()

    def _stream(self, name):
        return self.root / f"{self._spec['name']}.{name}"

    def _mount(self, volume):
        folder = self.volume(volume["name"])
        folder.mkdir(parents=True, exist_ok=True)
        if source := volume.get("configMap") or volume.get("secret"):
            files = self._sources[source.get("name") or source["secretName"]]
            project(folder, files, source.get("defaultMode", 0o644))

    def _value(self, variable):
        match variable:
            case {"value": text}:
                return self._expand(text)
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._sources[name][key]
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                return self._pod["metadata"]["name"]
        raise AssertionError(f"no stand-in for {variable}")

    def _expand(self, text):
        if any(Path(text).is_relative_to(mount) for mount in self._mounts.values()):
            return f"{self.root}{text}"
        return re.sub(r"\$\((\w+)\)", lambda found: self.environment.get(found[1], found[0]), text)
