"""A real etcd, API server and controller manager. Unless a node joins, no pod ever starts."""

import json
import secrets
import ssl
import subprocess
from contextlib import suppress

import httpx
import trustme

from tests.lab.process import clean_environment, free_port
from tests.lab.waiting import PATIENCE, eventually
from tests.system.kubernetes.manifests import program


class ControlPlane:
    def __init__(self, folder, stack, service_range, address="127.0.0.1"):
        self._folder, self._stack, self._processes = folder, stack, {}
        self.kubeconfig = folder / "kubeconfig"
        etcd, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
        self._client = stack.enter_context(self._make_credentials(address, port))
        self._start(
            "etcd",
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}",
        )
        self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--bind-address={address}",
            f"--advertise-address={address}",
            f"--endpoint-reconciler-type={'none' if address == '127.0.0.1' else 'lease'}",
            f"--secure-port={port}",
            "--tls-cert-file=server.pem",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
            "--service-account-key-file=server.key",
            "--service-account-signing-key-file=server.key",
            f"--service-cluster-ip-range={service_range}",
            "--allow-privileged",  # As in real clusters. What refuses such a pod must be Pod Security.
        )
        eventually(self._is_ready, 120)

    def start_controllers(self, controllers="statefulset,horizontalpodautoscaling,disruption"):
        self._start(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            f"--controllers={controllers}",
            "--horizontal-pod-autoscaler-sync-period=1s",
            "--service-account-private-key-file=server.key",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def start_for_a_node(self):
        self.start_controllers("*")
        self._start("kube-scheduler", f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0")

    def delete_pod(self, namespace, name, **options):
        self._client.delete(f"{_path('v1', 'Pod', namespace)}/{name}", params=options).raise_for_status()

    def apply(self, manifest, *, dry_run=False, subresource=""):
        """Apply the object as `kubectl apply --server-side --validate=strict` does."""
        metadata = manifest["metadata"]
        path = _path(manifest["apiVersion"], manifest["kind"], metadata.get("namespace"))
        options = {"fieldManager": "tests", "fieldValidation": "Strict", "force": "true"}
        return self._client.patch(
            f"{path}/{metadata['name']}/{subresource}".rstrip("/"),
            params=options | ({"dryRun": "All"} if dry_run else {}),
            headers={"Content-Type": "application/apply-patch+yaml"},
            content=json.dumps(manifest),
        )

    def list(self, version, kind, namespace=None, **query):
        return self._client.get(_path(version, kind, namespace), params=query).raise_for_status().json()["items"]

    def keys(self):
        return self._client.get("/openid/v1/jwks").raise_for_status().text

    def token_for(self, pod, audience):
        """Ask for a pod's token, as its kubelet does."""
        accounts = _path("v1", "ServiceAccount", pod["metadata"]["namespace"])
        spec = {"audiences": [audience], "boundObjectRef": {"kind": "Pod", "name": pod["metadata"]["name"]}}
        reply = self._client.post(f"{accounts}/{pod['spec']['serviceAccountName']}/token", json={"spec": spec})
        return reply.raise_for_status().json()["status"]["token"]

    def _make_credentials(self, address, port):
        ca, token, server = trustme.CA(), secrets.token_hex(), f"https://{address}:{port}"
        certificate = ca.issue_cert(address)
        ca.cert_pem.write_to_path(self._folder / "ca.pem")
        certificate.cert_chain_pems[0].write_to_path(self._folder / "server.pem")
        certificate.private_key_pem.write_to_path(self._folder / "server.key")
        (self._folder / "tokens.csv").write_text(f"{token},tests,tests,system:masters\n")
        config = {
            "clusters": [{"name": "tests", "cluster": {"server": server, "certificate-authority": "ca.pem"}}],
            "users": [{"name": "tests", "user": {"token": token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
            "current-context": "tests",
        }
        self.kubeconfig.write_text(json.dumps(config))
        return httpx.Client(
            base_url=server,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=self._folder / "ca.pem"),
            trust_env=False,
            timeout=PATIENCE,
        )

    def _start(self, name, *arguments):
        with (self._folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                [program(name), *arguments], cwd=self._folder, env=clean_environment(), stdout=log, stderr=log
            )
        self._processes[name] = self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def _is_ready(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self._folder / f"{name}.log").read_text()
        with suppress(httpx.TransportError):
            return self._client.get("/readyz").is_success
        return False


def _path(version, kind, namespace):
    root = "/api/v1" if version == "v1" else f"/apis/{version}"
    plural = kind.lower().replace("policy", "policie") + "s"
    return f"{root}/namespaces/{namespace}/{plural}" if namespace else f"{root}/{plural}"
