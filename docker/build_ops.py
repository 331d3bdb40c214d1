"""Builds a DeepSpeed wheel with CPU Adam and fused Adam compiled in, for the torch of the Python that runs this.

It needs g++ and an nvcc of torch's CUDA version (in CUDA_HOME, on PATH or in /usr/local/cuda), but no GPU and no
network. Install the wheel with `pip install --no-deps --force-reinstall`, then run check_ops.py.
"""

import argparse
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

# Machine code for one architecture also runs on its later minor versions: 8.0 covers the A10, L4, L40S and RTX 4090.
TURING_TO_BLACKWELL = "7.5;8.0;9.0;10.0;12.0+PTX"

# DeepSpeed compiles for the CPU that it builds on and has no setting for that, so a wheel from a machine with AVX-512
# dies with "Illegal instruction" on one without.
PORTABLE_CPU = """
assert OpBuilder.cpu_arch and OpBuilder.simd_width, "DeepSpeed chooses its CPU flags in another way now"
OpBuilder.cpu_arch = lambda self: "-march=x86-64-v3"
OpBuilder.simd_width = lambda self: "-D__AVX256__"
"""


def library_headers() -> list[str]:
    """torch's headers include those of cuBLAS and its like, which come with torch's wheels and not with nvcc."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = nvidia.submodule_search_locations if nvidia else None
    return [str(folder) for root in roots or () for folder in sorted(Path(root).glob("*/include"))]


def build(sdist: Path, destination: Path, architectures: str) -> None:
    environment = os.environ | {
        "DS_ACCELERATOR": "cuda",  # without a GPU in sight, it would build for its CPU back end
        "DS_BUILD_CPU_ADAM": "1",
        "DS_BUILD_FUSED_ADAM": "1",
        "DS_ENABLE_NINJA": "1",
        "TORCH_CUDA_ARCH_LIST": architectures,
        "NVCC_APPEND_FLAGS": f"--threads={min(len(os.sched_getaffinity(0)), 4)}",
        "CPATH": os.pathsep.join(filter(None, [os.environ.get("CPATH"), *library_headers()])),
        # Python's own flags ask for debugging information, which only slows the build and swells the wheel.
        "CFLAGS": "-O3 -g0 -DNDEBUG",
        "CXXFLAGS": "-O3 -g0 -DNDEBUG",
    }
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as source:
        subprocess.run(["tar", "-xf", sdist, "-C", source, "--strip-components=1", "--no-same-owner"], check=True)
        with Path(source, "op_builder", "builder.py").open("a") as builder:
            builder.write(PORTABLE_CPU)
        hook = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
        subprocess.run([sys.executable, "-c", hook, destination.resolve()], cwd=source, env=environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sdist", type=Path, help="deepspeed-VERSION.tar.gz")
    parser.add_argument("destination", type=Path, help="the folder for the wheel")
    parser.add_argument("--architectures", default="", help=f"compute capabilities (default: {TURING_TO_BLACKWELL})")
    args = parser.parse_args()
    if platform.machine() != "x86_64":
        parser.error(f"the ops are built for x86-64 only, and this machine is {platform.machine()}")
    if not args.sdist.is_file():
        parser.error(f"{args.sdist} is not a file: get it with `pip download --no-deps -c constraints.txt deepspeed`")
    build(args.sdist, args.destination, args.architectures or TURING_TO_BLACKWELL)


if __name__ == "__main__":
    main()
