"""The DreamBooth paper's evaluation: train on each subject, make four pictures for each prompt, and score them.

    python -m benchmarks.quality DATASET RESULTS --pretrained_model_name_or_path MODEL [any other settings]

DATASET is laid out as the paper's is: a folder for each subject, and prompts_and_classes.txt. Subjects without a
folder are left out. Run it again to continue. With other settings or photos, `train` continues or refuses each run.
"""

import argparse
import csv
import hashlib
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

TOKEN = "sks"
LIVE_CLASSES = ("cat", "dog")
COLUMNS = ("subject_fidelity", "prompt_fidelity", "variety", "class_drift", "class_variety")


@dataclass(frozen=True)
class Case:
    photos: Path
    noun: str
    prompts: list[str]

    def flags(self, class_images: Path | None) -> list[str]:
        """In the words that we share with diffusers' scripts."""
        flags = [f"--instance_data_dir={self.photos}", f"--instance_prompt=a {TOKEN} {self.noun}"]
        prior = ["--with_prior_preservation", f"--class_prompt=a {self.noun}", f"--class_data_dir={class_images}"]
        return flags + prior if class_images else flags


def read_cases(dataset: Path) -> list[Case]:
    text = (dataset / "prompts_and_classes.txt").read_text("utf-8-sig")
    classes, _, prompts = text.partition("\nPrompts")
    objects, _, live = prompts.partition("Live Subject Prompts")
    cases = []
    for row in csv.reader(classes.splitlines()):
        if len(row) == 2 and (dataset / row[0]).is_dir():
            name, noun = row
            templates = re.findall(r"'(.*)'\.format", live if live and noun in LIVE_CLASSES else objects)
            cases.append(Case(dataset / name, noun, [template.format(TOKEN, noun) for template in templates]))
    return cases


def dreamfleet(*arguments: str | Path) -> str:
    """In a process of its own, so that each stage finds the GPU empty."""
    done = subprocess.run([sys.executable, "-m", "trainer", *arguments], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(done.returncode)
    return done.stdout


def evaluate(case: Case, results: Path, settings: list[str]) -> dict[str, float]:
    folder = results / case.photos.name
    files = sorted(file for file in case.photos.rglob("*") if file.is_file())
    photos = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    asked = {"settings": settings, "noun": case.noun, "prompts": case.prompts, "photos": photos}
    report = folder / "scores.json"
    if not report.exists() or json.loads(report.read_text()).get("asked") != asked:
        output, class_images = folder / "output", results / "class-images" / case.noun
        dreamfleet("train", *case.flags(class_images), f"--output_dir={output}", *settings)
        prompts = [f"--prompt={prompt}" for prompt in (*case.prompts, f"a {case.noun}")]
        scored = dreamfleet("sample", output, *prompts, "--dest", folder / "pictures", "--score", "--json")
        report.write_text(json.dumps(json.loads(scored) | {"asked": asked}))
    return json.loads(report.read_text())["scores"]


def table(rows: dict[str, dict[str, str]], columns: Sequence[str]) -> str:
    lines = [["", *(column.replace("_", " ") for column in columns)], ["---"] * (len(columns) + 1)]
    lines += [[name, *(row.get(key, "") for key in columns)] for name, row in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("settings", nargs=argparse.REMAINDER, help="passed to `dreamfleet train`")
    arguments = parser.parse_args()
    try:
        cases = read_cases(arguments.dataset)
    except OSError as error:
        parser.error(str(error))
    if not cases:
        parser.error(f"none of the subjects in prompts_and_classes.txt has a folder in {arguments.dataset}")
    rows = {case.photos.name: evaluate(case, arguments.results, arguments.settings) for case in cases}
    means = {key: fmean(row[key] for row in rows.values()) for key in COLUMNS if all(key in r for r in rows.values())}
    cells = {
        name: {key: f"{score:.3f}" for key, score in row.items()} for name, row in (rows | {"mean": means}).items()
    }
    print(table(cells, COLUMNS))


if __name__ == "__main__":
    main()
