import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from trainer import __version__
from trainer.cli import COMMANDS, main, split_command
from trainer.config.fields import GROUPS, SETTINGS
from trainer.parsing import load_settings

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("argv", "command", "arguments"),
    [
        ("plan --json", "plan", "--json"),
        ("--seed 1", "train", "--seed 1"),
        ("launch --multi_gpu", "train", "--multi_gpu"),
        ("train_dreambooth.py --seed 1", "train", "train_dreambooth.py --seed 1"),
        ("--local_rank=1 train --seed 1", "train", "--seed 1"),
    ],
)
def test_flags_with_no_command_mean_train(argv, command, arguments):
    assert split_command(argv.split()) == (command, arguments.split())


def test_version_and_overview(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"dreamfleet {__version__}\n"
    assert main(["--help"]) == 0
    overview = capsys.readouterr().out
    assert all(f"  {name} " in overview and find_spec(f"trainer.commands.{name}") for name in COMMANDS)


def test_a_misspelt_command(capsys):
    assert main(["trian"]) == 2
    assert "Did you mean train?" in capsys.readouterr().err


def test_help_explains_every_setting_under_its_heading(capsys):
    with pytest.raises(SystemExit, match="0"):
        load_settings(["--help"])
    text = capsys.readouterr().out
    for heading, settings in GROUPS.items():
        section = text.partition(f"\n{heading}:\n")[2].partition("\n\n")[0]
        assert all(f"  --{setting.name}" in section and setting.field.description for setting in settings)
    assert sum(map(len, GROUPS.values())) == len(SETTINGS)
    assert "xformers" not in text


def test_bad_input_exits_2_with_one_line_and_without_importing_torch():
    command = [sys.executable, "-X", "importtime", ROOT / "entrypoint.py", "--learning_rat", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    lines = result.stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert result.returncode == 2
    assert [line for line in lines if not line.startswith("import time:")] == [
        "dreamfleet: error: There is no flag --learning_rat. Did you mean --learning_rate?"
    ]
    assert "pydantic" in imported and "torch" not in imported
