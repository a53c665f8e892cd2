"""One real Kubernetes node: containerd, a kubelet and kube-proxy, in the test's network namespace.

They have a mount namespace too, in which the machine's own settings and folders are out of their reach.
"""

import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.lab.needs import need_programs, unavailable
from tests.lab.waiting import eventually
from tests.system.kubernetes.manifests import program

ADDRESS, PODS, PAUSE = "10.20.0.1", "10.244.0.0/16", "egressgate-tests/pause:latest"
_PLUGINS = Path("/usr/lib/cni")
_CGROUP = "egressgate-tests-node"

_LAUNCH = """
mount -t tmpfs none /run; mkdir /run/cgroup; mount --rbind /sys/fs/cgroup /run/cgroup
mount -t sysfs none /sys; mount --rbind /run/cgroup /sys/fs/cgroup
for place in /var/lib /var/log; do mount --bind "$PWD/var" $place; done
for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_maxkeys \
        kernel/keys/root_maxbytes; do
    cat /proc/sys/$setting > /run/${setting##*/}; echo $setting
done > /run/settings
mount --make-rshared /
containerd --config containerd.toml > containerd.log 2>&1 &
until ctr version > /dev/null 2>&1; do sleep 0.2; done
ctr --namespace k8s.io images import images.tar > import.log 2>&1
"$0" --config proxy.json > kube-proxy.log 2>&1 &
for setting in $(cat /run/settings); do mount --bind /run/${setting##*/} /proc/sys/$setting; done
exec "$1" --config kubelet.json --kubeconfig kubeconfig --hostname-override node --node-ip "$2" > kubelet.log 2>&1
"""
_CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
cni = {{bin_dir = "{plugins}", conf_dir = "{folder}/cni"}}
"""


class Node:
    def __init__(self, folder):
        """`folder` has the control plane's kubeconfig, and the images as images.tar."""
        need_programs("containerd", "ctr", "runc", "iptables", "conntrack")
        if not (_PLUGINS / "bridge").exists():
            unavailable("the package containernetworking-plugins is not installed")
        self.folder = folder
        self._cgroups = [Path(each.parent, _CGROUP) for each in Path("/sys/fs/cgroup").glob("*/tasks")]
        self._cgroups = self._cgroups or [Path("/sys/fs/cgroup", _CGROUP)]

    def start(self):
        self._configure()
        for cgroup in self._cgroups:
            cgroup.mkdir(exist_ok=True)
            for name in ("cpuset.cpus", "cpuset.mems") if cgroup.parent.name == "cpuset" else ():
                (cgroup / name).write_text((cgroup.parent / name).read_text())
        # When the first process of its PID namespace ends, so does every pod.
        isolated = ["unshare", "--mount", "--propagation=private", "--pid", "--mount-proc", "--kill-child"]
        command = [*isolated, "sh", "-ec", _LAUNCH, program("kube-proxy"), program("kubelet"), ADDRESS]
        self._process = subprocess.Popen(command, cwd=self.folder, stdin=subprocess.DEVNULL)
        return self

    def close(self):
        self._process.kill()
        self._process.wait()
        eventually(self._remove_cgroups, 60)

    def kill(self, pod):
        """Send SIGKILL to the processes of a pod's containers."""
        for status in pod["status"]["containerStatuses"]:
            members = next(
                file for cgroup in self._cgroups for file in cgroup.rglob(f"{status['containerID'][-64:]}/cgroup.procs")
            )
            for pid in members.read_text().split():
                os.kill(int(pid), signal.SIGKILL)

    def output(self, pod, container):
        logs = (self.folder / "var/pods").glob(f"*_{pod['metadata']['uid']}/{container}/*.log")
        return "".join(log.read_text() for log in sorted(logs))

    def _remove_cgroups(self):
        for cgroup in self._cgroups:
            for folder, _, _ in cgroup.walk(top_down=False):
                with suppress(OSError):
                    folder.rmdir()
        return not any(map(Path.exists, self._cgroups))

    def _configure(self):
        bridge = {"type": "bridge", "bridge": "pods", "isDefaultGateway": True, "hairpinMode": True}
        bridge["ipam"] = {"type": "host-local", "subnet": PODS}
        files = {
            "cni/pods.conflist": {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]},
            "kubelet.json": {
                "apiVersion": "kubelet.config.k8s.io/v1beta1",
                "kind": "KubeletConfiguration",
                "authentication": {"webhook": {"enabled": False}},
                "authorization": {"mode": "AlwaysAllow"},
                "cgroupRoot": f"/{_CGROUP}",
                "enforceNodeAllocatable": [],
                "evictionHard": {"nodefs.available": "0%"},
                "imageGCHighThresholdPercent": 100,
                "failSwapOn": False,
                "resolvConf": "",
            },
            "proxy.json": {
                "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
                "kind": "KubeProxyConfiguration",
                "clientConnection": {"kubeconfig": str(self.folder / "kubeconfig")},
                "hostnameOverride": "node",
                "mode": "iptables",
                "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
            },
        }
        for name in ("cni", "var"):
            (self.folder / name).mkdir()
        for name, content in files.items():
            (self.folder / name).write_text(json.dumps(content))
        settings = _CONTAINERD.format(pause=PAUSE, plugins=_PLUGINS, folder=self.folder)
        (self.folder / "containerd.toml").write_text(settings)
