"""The export's README.md, in the form that the Hugging Face Hub reads."""

import re
from pathlib import Path
from typing import Any

import yaml

from .. import __version__
from ..models.licence import card_fields, licence_of
from .history import History
from .usage import loading_code, trigger_phrases

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def model_card(history: History) -> str:
    job, settings = history.job, history.job.settings
    source, lora = job.model.source, settings.method == "lora"
    task = "image-to-image" if settings.reference_data_dir else "text-to-image"
    header: dict[str, Any] = {
        **({"base_model": source} if HUB_NAME.fullmatch(source) and not Path(source).exists() else {}),
        **card_fields(job.model.path),
        "library_name": "diffusers",
        "pipeline_tag": task,
        "instance_prompt": trigger_phrases(job)[0],
        "tags": [task, "diffusers", "dreambooth", job.model.family, *(["lora"] if lora else [])],
    }
    if history.previews and (last := history.previews[-1].pictures):
        header["widget"] = [{"text": prompt, "output": {"url": files[0]}} for prompt, files in last.items()]

    kind = f"A rank {settings.rank} LoRA for" if lora else "A full fine-tune of"
    photos = sum(len(subject.photos) for subject in job.subjects)
    name = licence_of(job.model, settings.revision, job.cache_dir)
    paragraphs = [
        f"---\n{yaml.safe_dump(header, sort_keys=False, allow_unicode=True)}---",
        "# DreamBooth LoRA" if lora else "# DreamBooth fine-tune",
        f"{kind} {_code(source)}, trained with dreamfleet {__version__} on {photos} photo{'s' * (photos != 1)} "
        f"for {history.step} steps at {', '.join(map(str, settings.resolutions))} px, "
        f"with a batch of {job.global_batch_size} and a learning rate of {settings.learning_rate:g}.",
        "## Trigger phrase",
        *map(_code, trigger_phrases(job)),
        "## Use",
        "In this folder:",
        _block(loading_code(job, "."), "python"),
        "## Licence",
        "These weights derive from the base model, so its licence applies to them"
        + (f": {_code(name)}." if name else ". Its files do not name one: ask where you got it."),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _fence(text: str, shortest: int) -> str:
    """More backticks than the text has in a row, so that it cannot end its own quotation."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    fence, padding = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"


def _block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"
