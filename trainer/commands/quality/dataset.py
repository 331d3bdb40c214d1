"""The DreamBooth data set's layout: a folder for each subject, and one file with their classes and the prompts."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from ...base.errors import BadInput
from ...config.text import MIB, read_text

TOKEN = "sks"
LIVE_CLASSES = ("cat", "dog")


class Case(NamedTuple):
    photos: Path
    noun: str
    prompts: list[str]

    def settings(self, class_images: Path) -> dict[str, str]:
        """Under the names that we share with diffusers' scripts."""
        subject = {"instance_data_dir": str(self.photos), "instance_prompt": f"a {TOKEN} {self.noun}"}
        return subject | {"class_data_dir": str(class_images), "class_prompt": f"a {self.noun}"}


def read_cases(dataset: Path) -> list[Case]:
    """The subjects that have a folder."""
    file = dataset / "prompts_and_classes.txt"
    classes, _, prompts = read_text(file, MIB).replace("\xa0", " ").partition("\nPrompts")
    objects, _, live = prompts.partition("Live Subject Prompts")
    cases = []
    for name, noun in (map(str.strip, row) for row in csv.reader(classes.splitlines()) if len(row) == 2):
        if name and (dataset / name).is_dir():
            templates = re.findall(r"""['"](.*)['"]\.format""", live if live and noun in LIVE_CLASSES else objects)
            filled = [template.replace("{0}", TOKEN).replace("{1}", noun) for template in templates]
            cases.append(Case(dataset / name, noun, filled))
    if not cases or not all(case.prompts for case in cases):
        raise BadInput(f"{file} should list prompts, and the class of at least one folder beside it.")
    return cases
