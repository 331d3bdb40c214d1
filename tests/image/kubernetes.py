"""A real one-node Kubernetes: API server, controllers, scheduler, kubelet, containerd and DNS. It needs the sandbox."""

import contextlib
import json
import secrets
from pathlib import Path

from tests.image.processes import call, daemon, succeeds, wait_for

NODE = "sandbox"
NODE_ADDRESS = "10.88.0.1"
POD_NETWORK = "10.88.0.0/24"
CONTAINERD = "/run/kubernetes-containerd.sock"
CTR = ("ctr", "--address", CONTAINERD, "--namespace", "k8s.io")

# The kubelet insists on these for the whole machine. It is shown copies, so that the real ones stay as they are.
KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def keep_only(*images: str) -> None:
    """Pulls the images, whose tags an earlier run left pointing at its own builds, and drops those builds."""
    for image in images:
        call(*CTR, "images", "pull", "--plain-http", image)
    rows = (row.split() for row in call(*CTR, "images", "list").stdout.splitlines()[1:])
    digests = {name: digest for name, _, digest, *_ in rows}
    wanted = {digests[image] for image in images}
    if stale := [name for name, digest in digests.items() if digest not in wanted]:
        call(*CTR, "images", "remove", *stale)


class Cluster(contextlib.ExitStack):
    def __init__(self, folder: Path):
        super().__init__()
        self.folder = folder
        self.kubeconfig = folder / "kubeconfig"

    def kubectl(self, *arguments, **options):
        return call(
            "kubectl", "--kubeconfig", self.kubeconfig, "--cache-dir", self.folder / "cache", *arguments, **options
        )

    def answers(self, *arguments) -> bool:
        return self.kubectl(*arguments, check=False).returncode == 0

    def start_control_plane(self) -> None:
        call("ip", "link", "add", "cni0", "address", "02:00:00:00:00:01", "type", "bridge")
        call("ip", "address", "add", f"{NODE_ADDRESS}/24", "dev", "cni0")
        call("ip", "link", "set", "cni0", "up")

        key, certificate, token = self.folder / "key.pem", self.folder / "certificate.pem", secrets.token_hex()
        call(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate),
            *("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"),
        )
        server = {"server": "https://127.0.0.1:6443", "certificate-authority": str(certificate)}
        access = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._write("kubeconfig", {"apiVersion": "v1", "kind": "Config", **access})

        self._start("etcd", "--data-dir=etcd", "--unsafe-no-fsync")
        self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--advertise-address={NODE_ADDRESS}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={self._write('tokens.csv', f'{token},admin,1,system:masters')}",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--service-account-issuer=test",
            f"--service-account-key-file={certificate}",
            f"--service-account-signing-key-file={key}",
            "--kubelet-preferred-address-types=InternalIP",
            ready=lambda: self.answers("get", "--raw", "/readyz"),
        )
        alone = (f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0")
        self._start("kube-scheduler", *alone)
        self._start(
            "kube-controller-manager",
            *alone,
            f"--root-ca-file={certificate}",
            f"--service-account-private-key-file={key}",
            f"--flex-volume-plugin-dir={self.folder}/plugins",
            "--node-monitor-grace-period=1h",  # a busy machine is not a lost node
            ready=lambda: self.answers("get", "serviceaccount", "default"),
        )

    def start_node(self, store: Path, pause_image: str, image: str, resources: dict[str, str]) -> None:
        """`store` keeps unpacked layers between runs. `resources` are advertised with nothing behind them."""
        self._hide_the_machine()
        bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True}
        bridge["ipam"] = {"type": "host-local", "subnet": POD_NETWORK}
        self._write("cni/pods.conflist", {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]})
        containerd = f"""
            version = 2
            root = "{store}"
            grpc.address = "{CONTAINERD}"
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{pause_image}"
            restrict_oom_score_adj = true
            cni.bin_dir = "/usr/lib/cni"
            cni.conf_dir = "{self.folder}/cni"
        """
        self._start(
            "containerd",
            f"--config={self._write('containerd.toml', containerd)}",
            ready=lambda: succeeds(*CTR, "version"),
        )
        keep_only(pause_image, image)
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{CONTAINERD}",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [NODE_ADDRESS],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "volumePluginDir": f"{self.folder}/plugins",
            "makeIPTablesUtilChains": False,
            # The machine's memory and disk are not this kubelet's to manage.
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failSwapOn": False,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
        }
        self._start(
            "kubelet",
            f"--config={self._write('kubelet.json', kubelet)}",
            f"--kubeconfig={self.kubeconfig}",
            f"--root-dir={self.folder}/kubelet",
            f"--node-ip={NODE_ADDRESS}",
            ready=lambda: self.answers("wait", "--for=condition=Ready", "--timeout=5s", "node", NODE),
        )
        zone = (
            f".:53 {{\n bind {NODE_ADDRESS}\n kubernetes cluster.local {{\n kubeconfig {self.kubeconfig} test\n }}\n}}"
        )
        self._start("coredns", "-conf", self._write("Corefile", zone))
        patch = json.dumps({"status": {"capacity": resources}})
        self.kubectl("patch", "node", NODE, "--subresource=status", "--patch", patch)

    def namespace(self, name: str, security: str) -> "Namespace":
        self.kubectl("create", "namespace", name)
        levels = (f"pod-security.kubernetes.io/{mode}={security}" for mode in ("enforce", "warn"))
        self.kubectl("label", "namespace", name, *levels)
        wait_for(lambda: self.answers("get", "-n", name, "serviceaccount", "default"), "the service account")
        return Namespace(self, name)

    def _hide_the_machine(self) -> None:
        for name, value in KERNEL_SETTINGS.items():
            call("mount", "--bind", self._write(f"kernel/{name}", str(value)), f"/proc/sys/{name}")
        for folder in ("/var/log", "/var/lib/kubelet", "/var/lib/cni"):
            Path(folder).mkdir(exist_ok=True)
            call("mount", "-t", "tmpfs", "tmpfs", folder)
        call("mount", "--make-rshared", "/")

    def _start(self, *command, **options) -> None:
        self.enter_context(daemon(*command, logs=self.folder, cwd=self.folder, **options))

    def _write(self, name: str, content: str | dict) -> Path:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text((content if isinstance(content, str) else json.dumps(content)) + "\n")
        return path


class Namespace:
    def __init__(self, cluster: Cluster, name: str):
        self.cluster = cluster
        self.name = name

    def kubectl(self, *arguments, **options) -> str:
        return self.cluster.kubectl("--namespace", self.name, *arguments, **options).stdout

    def list(self, kind: str) -> list[dict]:
        return json.loads(self.kubectl("get", kind, "--output=json"))["items"]

    def exit_codes(self) -> dict[str, int]:
        """Of the pods that have ended and are still there."""
        return {
            pod["metadata"]["name"]: status["state"]["terminated"]["exitCode"]
            for pod in self.list("pods")
            for status in pod["status"].get("containerStatuses", [])
            if "terminated" in status["state"]
        }

    def outcome(self) -> str | None:
        """Complete or Failed, once the namespace's one Job has ended."""
        (job,) = self.list("jobs")
        conditions = {condition["type"] for condition in job["status"].get("conditions", [])}
        return next(iter(conditions & {"Complete", "Failed"}), None)

    def logs(self) -> str:
        return self.kubectl(
            "logs", "--selector=app.kubernetes.io/name=dreamfleet", "--prefix", "--tail=-1", check=False
        )

    def story(self) -> str:
        return self.kubectl("get", "pods,events", check=False) + self.logs()
