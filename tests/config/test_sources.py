"""One set of names, from flags, variables and a file."""

import argparse
import json

import pytest

from trainer.base.errors import BadInput
from trainer.parsing import parse


def test_flags_beat_variables_which_beat_the_file(load, write):
    write("job.yaml", "seed: 1\nmax_train_steps: 1\nnum_class_images: 1\n")
    settings = load("--config job.yaml --seed 3", DREAMFLEET_SEED="2", DREAMFLEET_MAX_TRAIN_STEPS="2")
    assert (settings.seed, settings.max_train_steps, settings.num_class_images) == (3, 2, 1)
    assert not settings.given("learning_rate")
    assert load(DREAMFLEET_CONFIG="job.yaml", DREAMFLEET_SEED="").seed == 1


def test_a_flag_also_beats_the_files_other_way_of_saying_the_same(load, write):
    write("job.yaml", "max_train_steps: 9\ninstance_data_dir: photos")
    settings = load("--config job.yaml --num_train_epochs 2 --dataset_name a/b")
    assert not settings.given("max_train_steps") and settings.instance_data_dir is None

    write("job.yaml", "method: full\nglobal_batch_size: 4")
    settings = load("--config job.yaml --rank 8 --gradient_accumulation_steps 2")
    assert (settings.method, settings.global_batch_size, settings.gradient_accumulation_steps) == ("lora", None, 2)
    assert load("--rank 8 --method full").method == "full"


@pytest.mark.parametrize(
    ("command", "name", "value"),
    [
        ("--learning-rate 1e-5", "learning_rate", 1e-5),
        ("--learning_rate=1.", "learning_rate", 1.0),
        ("--max-train_steps=7", "max_train_steps", 7),
        ("--logit_mean -1e-1", "logit_mean", -0.1),
        ("--instance_prompt '-a --b=c 100%'", "instance_prompt", "-a --b=c 100%"),
        ("--instance_prompt none", "instance_prompt", "none"),
        ("--zero_stage 3", "zero_stage", 3),
        ("--mixed_precision BF16", "mixed_precision", "bf16"),
        ("--optimizer AdamW", "optimizer", "adamw"),
        ("--variant=", "variant", None),
        ("--seed 1 --seed 2", "seed", 2),
        ("--validation_prompt 'a, b' --validation-prompt c", "validation_prompt", ("a, b", "c")),
        ("--random_flip --seed 1", "random_flip", True),
        ("--random_flip True", "random_flip", True),
        ("--random_flip 0", "random_flip", False),
        ("--random_flip=false", "random_flip", False),
        ("--random_flip --no-random-flip", "random_flip", False),
    ],
)
def test_flags_as_people_type_them(load, command, name, value):
    assert getattr(load(command), name) == value


def test_yaml_scalars_mean_what_their_setting_says(load, write):
    text = "mixed_precision: no\nlearning-rate: 1e-4\ncompile: off\nrevision: 012345\nrandom_flip: yes\nrank: ~\n"
    write("job.yaml", text + "validation_prompt: one\n")
    settings = load("--config job.yaml")
    assert (settings.mixed_precision, settings.learning_rate, settings.compile) == ("no", 1e-4, "off")
    assert (settings.revision, settings.random_flip, settings.validation_prompt) == ("012345", True, ("one",))
    assert settings.method == "full"


def test_the_settings_as_json_are_a_config(load, write):
    settings = load("--rank 4 --instance_prompt 'a 🐕: \"sks\"' --validation_prompt x --zero_stage 2")
    write("job.json", json.dumps(settings.model_dump(mode="json"), indent="\t"))
    assert load("--config job.json").model_dump() == settings.model_dump()


def test_other_programs_variables_are_not_settings(load):
    links = {
        "DREAMFLEET_PORT": "tcp://10.0.0.1:29500",
        "DREAMFLEET_SERVICE_HOST": "10.0.0.1",
        "DREAMFLEET_MINIO_SERVICE_PORT_API": "9000",
        "DREAMFLEET_PORT_29500_TCP_PROTO": "tcp",
        "DREAMFLEET_MAIN_PROCESS_PORT": "tcp://10.0.0.1:29500",
    }
    assert load(RANK="3", **links) == load()


@pytest.mark.parametrize(
    ("command", "environ", "message"),
    [
        ("--learning_rat 1", {}, "no flag --learning_rat. Did you mean --learning_rate?"),
        ("--max_train 1", {}, "Did you mean --max_train_steps?"),
        ("--config typo.yaml", {}, "typo.yaml: there is no setting resoluton. Did you mean resolution?"),
        ("", {"DREAMFLEET_SEEED": "1"}, "Did you mean DREAMFLEET_SEED?"),
        ("", {"DREAMFLEET_SEED": "x"}, "DREAMFLEET_SEED is 'x': it should be a valid integer."),
        ("--config comma.yaml", {}, "learning_rate in comma.yaml is '0,1'"),
        ("--config absent.yaml", {}, "absent.yaml cannot be read"),
        ("--learning_rate nan", {}, "finite"),
        ("--zero_stage 4", {}, "one of auto, 0, 1, 2, 3"),
        ("--random_flip=maybe", {}, "--random_flip is 'maybe'"),
        ("--seed --random_flip", {}, "--seed: expected one argument"),
        ("--instance_prompt a photo", {}, "'photo' is neither a flag nor a flag's value. Put a value with spaces in"),
        ("—seed 1", {}, "two hyphens"),
        ("--output_dir=", {}, "--output_dir is missing"),
        ("--with_prior_preservation --class_prompt dog", {}, "needs --class_data_dir."),
        (
            "--dataset_name a/b --instance_data_dir p",
            {},
            "--instance_data_dir and --dataset_name each say where the photos are",
        ),
        ("--aspect_ratio_buckets 512x512", {}, "height and width"),
    ],
)
def test_a_mistake_is_named_where_it_was_made(load, write, command, environ, message):
    write("typo.yaml", "resoluton: 512")
    write("comma.yaml", "learning_rate: 0,1")
    with pytest.raises(BadInput) as error:
        load(command, **environ)
    assert message in str(error.value)


def test_a_command_adds_its_own_arguments():
    parser = argparse.ArgumentParser(prog="dreamfleet other")
    parser.add_argument("place")
    parser.add_argument("--dry-run", action="store_true")
    argv = "--random_flip here --dry_run --pretrained_model_name_or_path m --instance_data_dir p --output_dir o"
    settings, arguments = parse(argv.split(), parser, environ={})
    assert (settings.random_flip, arguments.place, arguments.dry_run) == (True, "here", True)


def test_inputs_are_sought_in_the_working_folder_and_then_beside_the_file(load, write, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    write("jobs/job.yaml", "instance_data_dir: dog\noutput_dir: dog\nwork_dir: ~/scratch\nclass_data_dir: s3://b/k")
    write("jobs/dog/0.jpg", "")
    settings = load("--config jobs/job.yaml")
    assert (settings.instance_data_dir, settings.output_dir) == ("jobs/dog", "dog")
    assert (settings.work_dir, settings.class_data_dir) == ("/home/someone/scratch", "s3://b/k")
    write("dog/0.jpg", "")
    assert load("--config jobs/job.yaml").instance_data_dir == "dog"


def test_subjects_come_from_the_config_a_file_or_json(load, write):
    entries = json.dumps([{"instance_data_dir": "a", "weight": 2}, {"instance-data-dir": "b", "instance_prompt": "b"}])
    write("job.yaml", f"subjects: {entries}")
    write("concepts.json", entries)
    base = {"pretrained_model_name_or_path": "model", "output_dir": "out", "instance_prompt": "shared"}
    for command in ("--config job.yaml", "--concepts_list concepts.json", f"--subjects '{entries}'"):
        subjects = [(s.instance_data_dir, s.instance_prompt, s.weight) for s in load(command, base).each_subject()]
        assert subjects == [("a", "shared", 2), ("b", "b", 1)]
    with pytest.raises(BadInput, match=r"entry 2: there is no key wieght\. Did you mean weight"):
        load("--subjects '[{instance_data_dir: a}, {instance_data_dir: b, wieght: 1}]'", base)
