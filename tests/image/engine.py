"""A Docker engine with a store that outlasts the run. As a program, it builds the image there."""

import contextlib
import os
import ssl
import subprocess
import tempfile
from pathlib import Path

from tests.image.processes import call, daemon, succeeds

PROJECT = Path(__file__).parents[2]
CACHE = Path(os.environ["TEST_CACHE"], "image")
DOCKER = ("/usr/bin/docker", "--host", "unix:///run/docker.sock")  # Debian's client has BuildKit without a plugin
BASE = "localhost/base"
IMAGE = "dreamfleet:test"


def docker(*arguments, **options) -> subprocess.CompletedProcess:
    return call(*DOCKER, *arguments, **options)


@contextlib.contextmanager
def engine(logs: Path, *flags: str):
    command = ("dockerd", "--data-root", CACHE / "docker", "--iptables=false", "--ip-masq=false", *flags)
    with daemon(*command, logs=logs, ready=lambda: succeeds(*DOCKER, "info")):
        if leftovers := docker("ps", "--all", "--quiet").stdout.split():
            docker("rm", "--force", *leftovers)
        for kind in ("network", "volume", "image"):
            docker(kind, "prune", "--force")
        yield


def make(*arguments: str) -> list[str]:
    """The command for the Makefile's own `image` or `push`, with nothing changed but the base."""
    trusted = ssl.get_default_verify_paths().cafile
    flags = f"--build-arg BASE={BASE} --secret id=ca,src={trusted} --network host --progress plain"
    return ["make", f"DOCKER={' '.join(DOCKER)}", f"BUILD_FLAGS={flags}", "TAG=test", *arguments]


def import_folder(folder: Path, name: str, *flags: str) -> None:
    with subprocess.Popen(["tar", "-C", folder, "-c", "."], stdout=subprocess.PIPE) as tar:
        docker("import", *flags, "-", name, stdin=tar.stdout)


def bootstrap_base() -> None:
    """Makes what debian:bookworm-slim is made from, so that no container registry is needed."""
    with tempfile.TemporaryDirectory(dir=CACHE) as root:
        Path(root).chmod(0o755)
        call("debootstrap", "--variant=minbase", "bookworm", root)
        call("chroot", root, "sh", "-c", "apt-get clean && rm -f /var/lib/apt/lists/*_*")
        import_folder(Path(root), BASE)


def build() -> None:
    # This engine shares the machine's network, so it may change nothing there.
    with engine(CACHE, "--bridge=none", "--ip-forward=false"):
        if not succeeds(*DOCKER, "image", "inspect", BASE):
            bootstrap_base()
        # A download that breaks off is no fault of the Dockerfile, and a second try keeps the finished layers.
        if subprocess.run(make("image"), cwd=PROJECT).returncode:
            subprocess.run(make("image"), cwd=PROJECT, check=True)
        docker("builder", "prune", "--force", "--keep-storage", "16GB")
        print(docker("images", "dreamfleet").stdout)


if __name__ == "__main__":
    build()
