"""From files to runs, and what `plan` and `status` say of them."""

import json

import pytest

from trainer import cli
from trainer.base.errors import BadInput, Stopped
from trainer.base.storage import open_store
from trainer.cluster import warm
from trainer.cluster.signals import StopFlag
from trainer.commands.batch.backlog import Backlog
from trainer.commands.batch.slot import Slot
from trainer.commands.batch.source import RunSource
from trainer.config import Parser
from trainer.parsing import load_settings
from trainer.parsing.runs import read_shared
from trainer.state.record import RECORD, Record


def read(file, *flags):
    return RunSource(str(file), read_shared(flags, Parser())[1]).read()


def test_each_run_has_the_settings_that_train_would_read(tmp_path):
    (tmp_path / "ada").mkdir()
    top = "pretrained_model_name_or_path: a/b\ninstance_prompt: sks\nmax_train_steps: 9\nrank: 4\nseed: 1\n"
    (tmp_path / "runs.yaml").write_text(
        f"{top}output_dir: out/{{instance_data_dir}}-{{learning_rate}}\nsweep:\n  learning-rate: [1.0e-4, 4e-4]\n"
        "runs:\n- {instance_data_dir: ada, num_train_epochs: 2}\n- {instance_data_dir: s3://in/rex}"
    )
    runs = read(tmp_path / "runs.yaml", "--seed=7")
    outputs = ["out/ada-1.0e-4", "out/ada-4e-4", "out/s3-in-rex-1.0e-4", "out/s3-in-rex-4e-4"]
    assert [run.output_dir for run in runs] == outputs
    (tmp_path / "one.yaml").write_text(f"{top}instance_data_dir: ada\noutput_dir: out/ada-4e-4\nlearning_rate: 4e-4")
    assert runs[1].settings == load_settings([f"--config={tmp_path}/one.yaml", "--seed=7", "--num_train_epochs=2"])


def test_runs_on_one_base_are_brought_together(runs_file):
    bases = [{"pretrained_model_name_or_path": name, "seed": seed} for seed, name in enumerate("babab")]
    assert [run.settings.seed for run in read(runs_file(*bases))] == [0, 2, 4, 1, 3]


@pytest.mark.parametrize(
    ("top", "words"),
    [
        ({"sweep": {"seed": [1, 2]}}, "already the output of"),
        ({"sweep": {"seed": 1}}, "list of values"),
        ({"sweep": {"sede": [1]}}, "seed"),
        ({"sweep": {name: list(range(30)) for name in ("seed", "rank", "repeats")}}, "27,000 runs"),
        ({"runs": []}, "should be a list"),
        ({"run": [{}]}, "runs"),
    ],
)
def test_a_mistake_that_concerns_all_refuses_the_file(runs_file, top, words):
    with pytest.raises(BadInput, match=words):
        read(runs_file(**top))


def test_plan_checks_every_run_and_writes_nothing(runs_file, tmp_path, capsys):
    mistakes = {
        "dreamfleet train": {"num_processes": 8},
        "no setting rnak": {"rnak": 4},
        "/no/photos": {"instance_data_dir": "/no/photos"},
        "{rate}": {"output_dir": "out-{rate}"},
    }
    file = runs_file({"train_batch_size": 2}, {"max_train_steps": 7}, *mistakes.values())
    assert cli.main(["plan", file, "--json"]) == 2
    plan = json.loads(capsys.readouterr().out)
    assert (plan["refused"], plan["steps"], plan["samples"]) == (4, 10, 13)
    assert all(sum(words in (run["cause"] or "") for run in plan["runs"]) == 1 for words in mistakes)
    assert sum(bool(run["output_dir"]) for run in plan["runs"]) == 5 and not list(tmp_path.glob("out*"))
    assert cli.main(["plan", runs_file({})]) == 0 and "1 runs, 0 refused" in capsys.readouterr().out
    assert cli.main(["status", runs_file({})]) == 0 and "1 waiting" in capsys.readouterr().out


@pytest.mark.parametrize(
    "varied", [{"base_precision": ["int8", "nf4"]}, {"rank": [2, 4]}, {"lora_alpha": [1, 2]}], ids=str
)
def test_a_sweep_reloads_or_rebuilds_once_for_each_value(runs_file, varied):
    ((name, values),) = varied.items()
    file = runs_file(output_dir=f"out-{{seed}}-{{{name}}}", sweep={"seed": [1, 2, 3]} | varied)
    order = [(getattr(run.settings, name), run.settings.seed) for run in RunSource(file, {}).read()]
    assert order == [(value, seed) for value in values for seed in (1, 2, 3)]


@pytest.mark.parametrize(("listed", "third"), [(None, "2"), ("4, 6, GPU-ab", "GPU-ab")])
def test_each_worker_sees_one_gpu(monkeypatch, listed, third):
    monkeypatch.setattr(warm, "visible_gpus", lambda: [object()] * 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed or "")
    assert warm._own_gpu(2) == {"CUDA_VISIBLE_DEVICES": third}


def test_a_run_that_ended_elsewhere_since_it_was_planned_is_not_begun_again(runs_file):
    backlog = Backlog(RunSource(runs_file({}), {}), StopFlag(), wait=0, retry_failed=False)
    backlog._consider(backlog._waiting.popleft())
    planned = backlog.take()
    store, failed = open_store(planned.run.output_dir), Record(run="run", state="failed", attempt=6).encode()
    store.write(RECORD, failed)
    with pytest.raises(Stopped):
        Slot(backlog, None)._attempt(planned)
    assert store.read(RECORD) == failed


def test_an_empty_value_never_passes_for_the_top_levels(runs_file):
    top = {"validation_prompt": ["sks"], "caption_prefix": "red,"}
    entries = {"validation_prompt": [], "caption_prefix": "", "lora_alpha": None}, {"caption_prefix": None}
    emptied, unclear = read(runs_file(*entries, **top))
    assert (emptied.settings.validation_prompt, emptied.settings.caption_prefix) == ((), None)
    assert "run 2 has no value, and the top level gives one" in unclear.refusal
    with pytest.raises(BadInput, match=r"in the sweep .* has no value"):
        read(runs_file(**top, sweep={"caption_prefix": [None, "blue,"]}))


@pytest.mark.parametrize("naming", [{}, {"hub_model_id": "me/dog"}], ids=str)
def test_two_runs_never_push_to_one_repository(runs_file, naming):
    entries = {"output_dir": "a/lora", "seed": 1}, {"output_dir": "b/lora", "seed": 2}
    assert len(read(runs_file(*entries, push_to_hub=True, hub_model_id="me/dog-{seed}"))) == 2
    assert len(read(runs_file(*entries))) == 2
    with pytest.raises(BadInput, match=r"already the Hub repository of .* run 1"):
        read(runs_file(*entries, push_to_hub=True, **naming))


def test_a_placeholder_that_would_not_be_filled_is_refused(runs_file):
    entries = ({"class_prompt": "dog", "class_data_dir": name} for name in ("{old}/${HOME}", "class/{class_prompt}"))
    plain, templated = read(runs_file(*entries))
    assert plain.settings and "has {class_prompt}, which is filled in only in output_dir" in templated.refusal
