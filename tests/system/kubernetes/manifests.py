"""What kustomize makes of kubernetes/."""

import shutil
import subprocess

import yaml

from tests.lab.needs import conda_program
from tests.lab.process import ROOT

FOLDER = ROOT / "kubernetes"
PROXY, SANDBOXES = "egressgate", "egressgate-sandboxes"


def program(name):
    return conda_program("kubernetes", "docs/operations.md", name)


class Manifests(list):
    @classmethod
    def build(cls, folder):
        result = subprocess.run([program("kustomize"), "build", folder], capture_output=True, text=True, timeout=60)
        assert (result.returncode, result.stderr) == (0, "")
        return cls(yaml.safe_load_all(result.stdout))

    @classmethod
    def with_components(cls, scratch, *names):
        """A copy in which a user has chosen these components."""
        file = shutil.copytree(FOLDER, scratch, dirs_exist_ok=True) / "kustomization.yaml"
        chosen = {"components": [f"components/{name}" for name in names]}
        file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | chosen))
        return cls.build(scratch)

    def all(self, kind):
        return [each for each in self if each["kind"] == kind]

    def one(self, kind, name="egressgate"):
        (found,) = (each for each in self.all(kind) if each["metadata"]["name"] == name)
        return found

    def pod(self, kind, name="egressgate"):
        """A Pod, or the one that a workload's template describes."""
        owner = self.one(kind, name)
        if kind == "Pod":
            return owner
        template, claims = owner["spec"]["template"], owner["spec"].get("volumeClaimTemplates", [])
        names = [claim["metadata"]["name"] for claim in claims]
        volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in names]
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": f"{name}-x7k2p", "namespace": owner["metadata"]["namespace"]} | template["metadata"],
            "spec": template["spec"] | {"volumes": template["spec"].get("volumes", []) + volumes},
        }


def container(pod):
    (only,) = pod["spec"]["containers"]
    return only


def variables(pod):
    """Return a container's variables. Those that come from a Secret or another source are None."""
    return {each["name"]: each.get("value") for each in container(pod)["env"]}
