"""Splits the project's pins into one file for each heavy layer of the image.

A layer that copies only its own file is rebuilt only when that file changes, so an edit of pyproject.toml or a new
release of one library does not cost another download of torch or another compile of the ops.
"""

import argparse
import re
import tomllib
from pathlib import Path

CUDA = ("cuda-", "nvidia-", "triton=")
TORCH_IMPORTS = "filelock fsspec jinja2 markupsafe mpmath networkx setuptools sympy typing-extensions"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination", type=Path)
    parser.add_argument("--extras", default="", help="extras of pyproject.toml, separated by commas")
    parser.add_argument("--torch-index", default="", help="where torch comes from, if not PyPI")
    args = parser.parse_args()

    pins = [line for line in Path("constraints.txt").read_text().splitlines() if re.match(r"\w", line)]
    if args.torch_index:  # another build of torch names the CUDA libraries that suit it
        pins = [pin for pin in pins if not pin.startswith(CUDA)]

    def named(names: str) -> list[str]:
        return [pin for pin in pins if pin.partition("==")[0] in names.split()]

    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    requirements = project["dependencies"]
    for extra in filter(None, args.extras.split(",")):
        if extra not in project["optional-dependencies"]:
            parser.error(f"there is no extra {extra!r}: choose from {', '.join(project['optional-dependencies'])}")
        requirements += project["optional-dependencies"][extra]

    files = {
        "torch.txt": named(f"torch {TORCH_IMPORTS}") + [pin for pin in pins if pin.startswith(CUDA)],
        "ops.txt": named("deepspeed ninja"),
        "requirements.txt": requirements,
        "constraints.txt": pins,
    }
    args.destination.mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        (args.destination / name).write_text("".join(f"{line}\n" for line in sorted(lines)))


if __name__ == "__main__":
    main()
