import json
import re
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest

from tests.image.engine import IMAGE, PROJECT, docker, make
from tests.image.jobs import container
from tests.image.processes import call

pytestmark = pytest.mark.usefixtures("dockerd")

OPS = "/opt/venv/lib/python3.11/site-packages/deepspeed/ops/adam"


def inside(*command: str, **options):
    flags = ("--rm", "--network=none", "--interactive", f"--entrypoint={command[0]}")
    return docker("run", *container(None, *flags), *command[1:], **options)


def inspect(image: str) -> dict:
    return json.loads(docker("image", "inspect", image).stdout)[0]


@pytest.fixture(scope="module")
def ops(tmp_path_factory) -> dict[str, Path]:
    folder = tmp_path_factory.mktemp("ops")
    name = docker("create", IMAGE).stdout.strip()
    docker("cp", f"{name}:{OPS}/.", folder)
    docker("rm", "--volumes", name)
    return {library.name.partition("_op.")[0]: library for library in folder.glob("*.so")}


def test_the_ops_use_avx2_and_no_avx512(ops):
    assert ops.keys() == {"cpu_adam", "fused_adam"}
    listings = {name: call("objdump", "--disassemble", "--wide", library).stdout for name, library in ops.items()}
    assert "%ymm" in listings["cpu_adam"]
    for listing in listings.values():
        # In 64-bit code the byte 62 starts nothing but an AVX-512 (EVEX) instruction, whatever its registers.
        assert not re.findall(r"^ +\w+:\t62 .*|.*%(?:zmm|k[0-7]\b).*", listing, re.MULTILINE)


def test_fused_adam_has_code_for_turing_through_blackwell(ops):
    cuobjdump = "/opt/venv/lib/python3.11/site-packages/triton/backends/nvidia/bin/cuobjdump"
    library = f"{OPS}/{ops['fused_adam'].name}"
    architectures = re.findall(r"sm_(\d+)", inside(cuobjdump, "--list-elf", library).stdout)
    assert set(architectures) == {"75", "80", "90", "100", "120"}
    assert "sm_120" in inside(cuobjdump, "--list-ptx", library).stdout


def test_the_check_that_guards_the_build_fails_without_the_ops():
    """The project's own environment has a DeepSpeed with none."""
    result = call(PROJECT / ".venv/bin/python", PROJECT / "docker/check_ops.py", check=False)
    assert result.returncode == 1
    assert "installed without cpu_adam and fused_adam" in result.stderr


def test_there_is_nothing_to_compile_deepspeed_with():
    assert inside("find", "/opt", "/usr", "-name", "ninja", "-o", "-name", "nvcc").stdout == ""


def test_torch_compile_has_its_compiler():
    program = "import torch; print(torch.compile(lambda x: x * 2 + 1)(torch.ones(3)).tolist())"
    assert inside("python", "-c", program).stdout.strip() == "[3.0, 3.0, 3.0]"


def test_mpi_and_the_rdma_libraries_load():
    program = (
        "import ctypes; from mpi4py import MPI; ctypes.CDLL('libibverbs.so.1'); ctypes.CDLL('librdmacm.so.1');"
        "print(MPI.COMM_WORLD.allreduce(1))"
    )
    # Open MPI's launcher, unlike its library, wants a user with a name.
    launcher = ("--rm", "--network=none", "--read-only", "--entrypoint=mpirun", IMAGE)
    assert docker("run", *launcher, "--oversubscribe", "-n", "2", "python", "-c", program).stdout.count("2") == 2


def test_the_image_holds_the_pinned_versions():
    pins = set((PROJECT / "constraints.txt").read_text().split())
    installed = set()
    for package in json.loads(inside("pip", "list", "--format=json").stdout):
        name = re.sub(r"[_.]", "-", package["name"].lower())
        if name not in ("dreamfleet", "nvidia-ml-py", "pip"):
            installed.add(f"{name}=={package['version']}")
    assert any(package.startswith("torch==") for package in installed)
    assert installed <= pins


def test_the_image_describes_itself_and_keeps_no_build_secret():
    config = inspect(IMAGE)["Config"]
    assert inside("dreamfleet", "--version").stdout.split()[-1] == config["Labels"]["org.opencontainers.image.version"]
    assert config["User"] == "1000:1000"
    assert "NVIDIA_DRIVER_CAPABILITIES=compute,utility" in config["Env"]
    size = Path(ssl.get_default_verify_paths().cafile).stat().st_size
    search = ("/", "-xdev", "-size", f"{size}c", "-not", "-path", "/etc/ssl/*", "-readable")
    secret = Path(ssl.get_default_verify_paths().cafile).read_text()
    for file in inside("find", *search, check=False).stdout.splitlines():
        assert inside("cmp", "-s", "-", file, input=secret, check=False).returncode


def test_an_edit_rebuilds_only_the_last_layer_and_needs_no_network(tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(PROJECT, checkout, ignore=shutil.ignore_patterns(".venv", ".git", ".*_cache", "demo-output"))
    with (checkout / "pyproject.toml").open("a") as file:
        file.write("\n[tool.edited]\n")
    with (checkout / "trainer/__init__.py").open("a") as file:
        file.write("\nEDITED = True\n")
    (checkout / ".env").write_text("HF_TOKEN=not-for-the-image\n")
    subprocess.run(make("image", "IMAGE=edited"), cwd=checkout, check=True)
    try:
        before, after = (inspect(image)["RootFS"]["Layers"] for image in (IMAGE, "edited:test"))
        look = "python -c 'from trainer import EDITED' && ! find / -xdev -name .env 2>/dev/null | grep ."
        docker("run", "--rm", "--network=none", "--entrypoint=sh", "edited:test", "-c", look)
    finally:
        docker("rmi", "edited:test", "edited:latest")
    assert before[:-1] == after[:-1]
    assert before[-1] != after[-1]
