"""What commit d0a5ec3 released stays: its interface, and what its seeded runs learn. released.json came from it."""

import contextlib
import io
import json
import re
from pathlib import Path

import pytest

from tests.harness import master_weights, metrics, train
from trainer import cli
from trainer.config.fields import SETTINGS
from trainer.config.foreign.names import ACCELERATE, DIFFUSERS, Refused, fate_of

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
PREVIEWS = {"validation_prompt": ("sks",), "num_validation_images": 1, "dino_model": "none", "clip_model": "none"}
FLUX2_LAYERS = (  # the release's default, which lacked the single blocks' output layers
    "attn.to_q,attn.to_k,attn.to_v,attn.to_out.0,attn.add_q_proj,attn.add_k_proj,attn.add_v_proj,attn.to_add_out,"
    "attn.to_qkv_mlp_proj"
)


def printed(*argv):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        assert cli.main(list(map(str, argv))) == 0
    return output.getvalue()


def key_paths(value, prefix=""):
    """Of the objects in a JSON value, to two levels."""
    if not isinstance(value, dict) or prefix.count(".") > 1:
        return []
    return [path for key, inner in value.items() for path in (prefix + key, *key_paths(inner, f"{prefix}{key}."))]


def interface():
    own = {name: re.findall(r"^  (--\w+)", printed(name, "--help"), re.MULTILINE) for name in cli.COMMANDS}
    accepted = [name for name in (*SETTINGS, *DIFFUSERS, *ACCELERATE) if not isinstance(fate_of(name), Refused)]
    return {
        "commands": list(own),
        "flags": [f"{name} {flag}" for name, flags in own.items() for flag in flags],
        "accepted flags of train": sorted({*SETTINGS, *accepted}),
        "defaults": [f"{name}={setting.field.default!r}" for name, setting in SETTINGS.items()],
        "choices": [f"{name}={choice}" for name, setting in SETTINGS.items() for choice in setting.choices],
    }


def results(settings, tmp_path):
    job = settings(rank=4, **PREVIEWS)
    outputs = {"lora": train(**job), "full": train(**settings("sd", "full", export_single_file=True))}
    plan = [f"--{name}={value}" for name, value in settings(name="planned", zero_stage=3).items()]
    sample = ["--prompt", "sks", "--num_images", 1, "--dest", tmp_path / "drawn", "--work_dir", tmp_path]
    documents = {
        "plan": printed("plan", "--json", *plan),
        "status": printed("status", "--json", outputs["lora"]),
        "sample": printed("sample", "--json", outputs["lora"], *sample),
        **{
            str(file.relative_to(outputs["lora"])): file.read_text().splitlines()[0]
            for file in outputs["lora"].rglob("*.jsonl")
        },
    }
    found = {f"keys of {name}": key_paths(json.loads(text)) for name, text in documents.items()}
    for method, output in outputs.items():
        files = (str(file.relative_to(output)) for file in output.rglob("*") if file.is_file())
        found[f"files of a {method} run"] = sorted(re.sub("-[0-9a-f]{8}[.]", "-ID.", name) for name in files)
    return found


def seeded_run(settings, name):
    """The losses, and a sum of the weights to which each contributes in its own measure."""
    kind, method = name.split()
    layers = {"lora_layers": FLUX2_LAYERS} if name == "flux2 lora" else {}
    output = train(**settings(kind, name, method=method, learning_rate=1e-2, adam_epsilon=1e-4, **layers))
    weights = [tensor.double().square().sum().item() for _, tensor in sorted(master_weights(output).items())]
    return [*(row["loss"] for row in metrics(output)), sum(index * each for index, each in enumerate(weights, 1))]


def assert_nothing_is_missing(found):
    assert {kind: sorted(set(RELEASED[kind]) - set(names)) for kind, names in found.items()} == dict.fromkeys(found, [])  # noqa: RUF024


def test_commands_flags_and_settings_remain():
    assert_nothing_is_missing(interface())


def test_json_keys_and_the_outputs_files_remain(settings, tmp_path):
    assert_nothing_is_missing(results(settings, tmp_path))


@pytest.mark.parametrize("name", RELEASED["seeded runs"])
def test_a_seeded_run_learns_what_it_did(settings, name):
    assert seeded_run(settings, name) == pytest.approx(RELEASED["seeded runs"][name], rel=1e-4)
