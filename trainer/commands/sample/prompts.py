"""The prompts to draw. A file of them is plain text, with one on each line."""

import re
from pathlib import Path

from ...base.errors import BadInput
from ...config import Settings
from ...config.text import MIB, read_text
from ...data.captions import tidy
from ...data.triggers import spelled_out
from .weights import UNNAMED

STRUCTURED = (".json", ".jsonl", ".toml", ".yaml", ".yml", ".csv", ".tsv")
OPTION = re.compile(r"(?<!\S)--[a-z]\w*(?=\s)")
"""As kohya's and A1111's lists have them after a prompt: `--w 768`."""


def read_prompts(file: Path) -> list[str]:
    if file.suffix.lower() in STRUCTURED:
        raise BadInput(f"--prompts_file takes plain text with one prompt on each line. Save {file} as that.")
    prompts = []
    for number, line in enumerate(read_text(file, MIB).split("\n"), 1):
        line = " ".join(line.split())  # text pasted from a page has no-break spaces
        if not line or line.startswith("#"):
            continue
        if option := OPTION.search(line):
            raise BadInput(
                f"Line {number} of {file} has the option {option[0]}, which would be drawn as a part of the prompt. "
                "Remove it, and give a flag such as --negative_prompt, --width or --seed."
            )
        prompts.append(line)
    if not prompts:
        raise BadInput(f"{file} holds no prompt. Write one on each line.")
    return prompts


def with_trigger(prompts: list[str], settings: Settings) -> list[str]:
    given = {tidy(subject.instance_prompt or "") for subject in settings.each_subject()}
    meanings = {""} if UNNAMED in given or settings.train_data_dir else given  # whose folders may be gone
    return [spelled_out(prompt, meanings, f"The prompt {prompt!r}") for prompt in prompts]
