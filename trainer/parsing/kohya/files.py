"""kohya's files: a TOML of flags, a TOML of folders, and the prompts to preview."""

import logging
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ...base.errors import BadInput
from ...config.choices import Choice, Choices, agree, choose, overlay
from ...config.documents import MAX_BYTES, read_json, read_toml
from ...config.fields import SETTINGS
from ...config.foreign.fates import Ignored, Renamed
from ...config.foreign.kohya import KOHYA
from ...config.foreign.names import fate_of
from ...config.spelling import canonical, suggest
from ...config.text import read_text
from ..translation import translate

log = logging.getLogger(__name__)

_SUBJECT_KEYS = {
    "image_dir": "instance_data_dir",
    "class_tokens": "instance_prompt",
    "num_repeats": "repeats",
    "conditioning_data_dir": "mask_data_dir",
}
_FLAG_OF = {"batch_size": "train_batch_size", "metadata_file": "in_json"}
_DATASET_KEYS = {*_SUBJECT_KEYS, *_FLAG_OF, "is_reg", *SETTINGS, *KOHYA} - {"dataset_config"}


def take_config(sources: Sequence[Choices]) -> Choices:
    """Read the --config_file that is kohya's, and leave accelerate's in `sources`. A command may name both."""
    found: Choices = {}
    for source in sources:
        if named := source.pop("config_file", None):
            for value in named.value if isinstance(named.value, list) else [named.value]:
                choice = named._replace(value=value)
                path = Path(choice.path())
                if not path.exists() and Path(f"{path}.toml").exists():  # kohya lets the ending be left out
                    path = Path(f"{path}.toml")
                if path.suffix.lower() == ".toml":
                    found = _read_config(path)
                else:
                    source["config_file"] = choice
    return found


def _read_config(path: Path) -> Choices:
    document = read_toml(path)
    if "datasets" in document:
        raise BadInput(f"{path} lists datasets. Give it with --dataset_config, not --config_file.")
    choices: Choices = {}
    for heading, section in document.items():  # sections only group the keys
        for key, value in section.items() if isinstance(section, dict) else [(heading, section)]:
            name = canonical(key).lower()
            if name in SETTINGS or fate_of(name):
                if value not in ("", []):
                    choose(choices, name, Choice(value, f"{key} in {path}", path.parent))
            elif near := get_close_matches(name, [*SETTINGS, *KOHYA], n=1, cutoff=0.85):
                raise BadInput(f"{path}: there is no key {key}. Did you mean {near[0]}?")
            else:  # front ends keep keys of their own in the file
                log.warning("Ignoring %s in %s, as kohya's scripts do: they have no such flag.", key, path)
    return choices


def with_dataset_config(given: Choices) -> Choices:
    """As in kohya's scripts, what the file says of its folders beats the flags."""
    choices = dict(given)
    if not (named := choices.pop("dataset_config", None)):
        return choices
    path = Path(named.path())
    subjects: list[Choices] = []
    classes: list[Choices] = []
    for subset in _subsets(path):
        is_class = subset.pop("is_reg", Choice("false", "")).is_on
        (classes if is_class else subjects).append(subset)
    if not subjects:
        raise BadInput(f"{path} has no [[datasets.subsets]] with photos of a subject.")
    entries = [
        {ours: subset.pop(key).value for key, ours in _SUBJECT_KEYS.items() if key in subset} for subset in subjects
    ]
    read = _shared(subjects, choices) | _class_images(classes, path)
    for name, choice in read.items():
        if name in choices and not agree(name, choices[name], choice):
            log.warning("%s contradicts %s, and wins.", choice.cite(), choices[name].cite())
    for name in ("instance_data_dir", "subjects", "dataset_name", "train_data_dir", "reg_data_dir"):
        if unused := choices.pop(name, None):
            log.warning("Ignoring %s: %s names the folders.", unused.origin, path)
    return overlay(choices, read | {"subjects": Choice(entries, f"the subsets in {path}", path.parent)})


def _subsets(path: Path) -> Iterator[Choices]:
    """Each with what it inherits from its dataset and from [general]."""
    document = read_toml(path)
    if stray := sorted(document.keys() - {"general", "datasets"}):
        raise BadInput(f"{path} should hold [general] and [[datasets]], and has {stray[0]}. Is it a --config_file?")
    [general] = _tables([document.get("general", {})], "[general]", path)
    for dataset in _tables(document.get("datasets", []), "[[datasets]]", path):
        for subset in _tables(dataset.pop("subsets", []), "[[datasets.subsets]]", path):
            choices: Choices = {}
            for key, value in (general | dataset | subset).items():
                name = _FLAG_OF.get(key, key)
                if key == "custom_attributes":
                    raise BadInput(f"{key} in {path} is refused: every subset is trained alike. Leave it out.")
                if name not in _DATASET_KEYS:
                    raise BadInput(f"{path}: there is no key {key}.{suggest(key, _DATASET_KEYS)}")
                if value != "":
                    choices[name] = Choice(value, f"{key} in {path}", path.parent)
            if "image_dir" not in choices:
                raise BadInput(f"{path} has a subset with no image_dir.")
            yield choices


def _tables(value: Any, heading: str, path: Path) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(table, dict) for table in value):
        raise BadInput(f"{path}: write that section's heading as {heading}.")
    return value


def _shared(subsets: list[Choices], flags: Choices) -> Choices:
    """The settings that kohya has for each subset, and we for the whole run."""
    shared = {key: choice for subset in subsets for key, choice in subset.items()}
    read = translate(shared)
    for key, choice in shared.items():
        fate = KOHYA.get(key)
        name = fate.to if isinstance(fate, Renamed) else key
        unsaid = flags.get(name) or Choice(str(SETTINGS[name].field.default if name in SETTINGS else False), "")
        if key == "random_crop":  # the opposite of its setting
            unsaid = Choice(str(name in flags and not flags[name].is_on), "")
        if not isinstance(fate, Ignored) and len({_meaning(subset.get(key, unsaid)) for subset in subsets}) > 1:
            raise BadInput(f"{choice.origin} differs among the subsets, and a run has one value. Put it in [general].")
    for key, choice in shared.items():  # false, too, beats a flag
        if isinstance(fate := KOHYA.get(key), Renamed) and fate.switch and not choice.is_on and fate.to in flags:
            read[fate.to] = choice._replace(value=str(fate.value == "false"))
    return read


def _meaning(choice: Choice) -> frozenset[str]:
    """The same for 512 and [512, 512], and for 0, 0.0 and false."""
    return frozenset(word.removesuffix(".0").replace("false", "0") for word in choice.word.replace(",", " ").split())


def _class_images(subsets: list[Choices], path: Path) -> Choices:
    if len(subsets) > 1:
        raise BadInput(
            f"{path} has {len(subsets)} subsets with is_reg, and one is supported. Put their pictures in one folder, "
            "with caption files, or give each subject its class_data_dir in --subjects."
        )
    names = {"image_dir": "reg_data_dir", "class_tokens": "class_prompt"}
    if subsets:
        log.info("Each photo is paired with a class image, so of the is_reg subset only %s count.", " and ".join(names))
    return {ours: subset[key] for subset in subsets for key, ours in names.items() if key in subset}


def read_prompts(path: Path) -> list[str]:
    entries: Any
    if path.suffix.lower() == ".toml":
        [table] = _tables([read_toml(path).get("prompt", {})], "[prompt]", path)
        entries = [table | subset for subset in _tables(table.pop("subset", []), "[[prompt.subset]]", path)]
    elif path.suffix.lower() == ".json":
        entries = read_json(path)
    else:
        entries = [line for line in read_text(path, MAX_BYTES).splitlines() if line.strip() and line[0] != "#"]
    entries = entries if isinstance(entries, list) else []
    lines: list[Any] = [entry.get("prompt") if isinstance(entry, dict) else entry for entry in entries]
    if not lines or not all(isinstance(line, str) for line in lines):
        raise BadInput(f"{path} should hold a list of prompts.")
    prompts = [line.partition(" --")[0].strip() for line in lines]
    if prompts != entries:
        log.info("Only the prompts are read from %s. Size, seed, steps and guidance are the run's.", path)
    return prompts
