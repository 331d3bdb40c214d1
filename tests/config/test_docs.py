"""The manual and the examples say only what the program takes."""

import argparse
import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from docs import settings as reference
from tests.harness import job_for
from trainer.cli import split_command
from trainer.commands import quality
from trainer.commands.batch import launcher, survey
from trainer.config import Parser
from trainer.config.fields import SETTINGS
from trainer.data import captions, decoding, folders
from trainer.parsing.sources import read_flags
from trainer.parsing.translation import translate

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    "sd-full": "sd",
    "sd-8gb": "sd",
    "sd-lora": "sd",
    "two-subjects": "sd",
    "sdxl-lora": "sdxl",
    "sd3-lora": "sd3",
    "flux-lora": "flux",
    "flux-lora-prodigy": "flux",
    "flux-full": "flux",
    "flux-kontext-lora": "flux_kontext",
    "flux2-klein-lora": "flux2",
    "flux2-dev-lora": "flux2-dev",
    "qwen-image-lora": "qwen-image",
    "qwen-image-2.1-lora": "qwen-2.1",
    "qwen-image-edit-lora": "qwen-edit",
    "flux3-klein-lora": "flux3",
    "chroma-lora": "chroma",
    "krea2-lora": "krea2",
}


def commands(page):
    """The arguments of each command in the page's shell blocks: after `dreamfleet`, its image, or `entrypoint.py`."""
    for block in re.findall(r"^ *```(?:bash|sh|shell|console)\n(.*?)^ *```", page.read_text(), re.S | re.M):
        for line in block.replace("\\\n", " ").splitlines():
            line = re.sub(r"\$\{[^}]*\}|\$\([^)]*\)|\$\w+", "1", line)
            words = shlex.split(line, comments=True) if re.search(r"dreamfleet|entrypoint\.py", line) else []
            starts = [
                n for n, word in enumerate(words) if re.fullmatch(r"(.*/)?(dreamfleet(:\S+)?|entrypoint\.py)", word)
            ]
            if starts and not {"build", "tag", "push", "save", "kubectl", "cd", "clone", "enroot", "pip"} & set(
                words[: starts[-1]]
            ):
                arguments = words[starts[-1] + 1 :]
                ends = [n for n, word in enumerate(arguments) if re.match(r"[|>&;]|2>", word)]
                yield arguments[: min(ends, default=None)]


class Parsed(BaseException):
    """Ends a command as soon as it has understood its arguments."""


def check_command(argv, monkeypatch):
    command, arguments = split_command(argv)
    if {"--help", "--version"} & set(arguments):
        return
    if command in ("train", "batch", "quality", "plan", "doctor", "demo"):
        parser = {"batch": launcher.parser, "quality": quality.parser}.get(command, Parser)()
        if command == "plan" and survey.names_runs(arguments):
            parser.add_argument("runs")
        if own := {"plan": "--json", "doctor": "--train"}.get(command):
            parser.add_argument(own, action="store_true")
        for name, choice in translate(read_flags(arguments, parser)[0]).items():
            if name in SETTINGS and not SETTINGS[name].is_table:
                TypeAdapter(SETTINGS[name].field.annotation).validate_python(SETTINGS[name].convert(choice.value))
            elif name == "config" and choice.value.startswith("examples/"):
                assert (ROOT / choice.value).exists()
        return

    def parse_and_leave(parser, argv):
        argparse.ArgumentParser.parse_args(parser, argv)
        raise Parsed

    monkeypatch.setattr(Parser, "parse_args", parse_and_leave)
    with pytest.raises(Parsed):
        import_module(f"trainer.commands.{command}").main(arguments)


@pytest.mark.parametrize(
    "argv", [pytest.param(argv, id=f"{page.name}: {' '.join(argv)[:60]}") for page in PAGES for argv in commands(page)]
)
def test_every_command_in_the_manual_parses(argv, monkeypatch):
    check_command(argv, monkeypatch)


def test_commands_are_found_at_all():
    assert ["plan", "--config", "examples/flux-lora.yaml", "--max_train_steps", "800"] in commands(
        ROOT / "docs/settings.md"
    )


def test_the_troubleshooting_page_quotes_real_messages():
    quotes = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    source = "".join(file.read_text() for file in (ROOT / "trainer").rglob("*.py"))
    assert quotes
    assert [quote for quote in quotes if quote not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_settings_page_is_current():
    page = (ROOT / "docs/settings.md").read_text()
    assert page == reference.render(), "run: python -m docs.settings > docs/settings.md"


def test_the_stated_limits_are_the_real_ones():
    page = (ROOT / "docs/data.md").read_text()
    sizes = [f"{limit // 2**20} MiB" for limit in (captions.MAX_CAPTION_BYTES, captions.MAX_METADATA_BYTES)]
    assert all(f"| {limit} |" in page for limit in (f"{decoding.MAX_PIXELS:,}", f"{folders.MAX_FILES:,}", *sizes))


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.stem)
def test_each_example_becomes_a_job(example, load, miniature, photos, tmp_path):
    (tmp_path / "photos").mkdir()
    for subject in ("dog", "teapot"):
        (tmp_path / "photos" / subject).symlink_to(photos)
    for folder in ("before", "after"):
        shutil.copytree(photos, tmp_path / folder)
    model = miniature(EXAMPLES[example.stem])
    settings = load(f"--config '{example}' --pretrained_model_name_or_path '{model}' --work_dir work", defaults={})
    job = job_for(4, **settings.model_dump(exclude_unset=True) | {"resolution": 32})
    assert job.settings.method == ("lora" if "lora" in example.stem else "full")
    assert job.settings.max_train_steps == settings.max_train_steps
    assert all(len(subject.photos) == 5 for subject in job.subjects)
