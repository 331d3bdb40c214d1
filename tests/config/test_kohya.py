"""Commands and TOML files that were written for kohya's scripts."""

import logging
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

from tests.harness import job_for, train
from trainer.base.errors import BadInput
from trainer.config.fields import SETTINGS
from trainer.config.foreign.fates import Ignored, Refused, Renamed
from trainer.config.foreign.kohya import KOHYA
from trainer.config.foreign.names import ACCELERATE, DIFFUSERS, fate_of
from trainer.data import prompts

# Those of all the scripts for SD, SDXL, SD3 and FLUX.1. One that takes a value ends in "=".
FLAGS = (Path(__file__).parent / "kohya_flags.txt").read_text().split()
LORA = "sdxl_train_network.py --train_data_dir img"
FLUX = "flux_train_network.py --train_data_dir img"
DATASET = """
[general]
shuffle_caption = true
caption_extension = ".txt"
num_repeats = 3
[[datasets]]
resolution = [768, 768]
batch_size = 2
  [[datasets.subsets]]
  image_dir = "dog"
  class_tokens = "sks dog"
  num_repeats = 10
  flip_aug = false
  [[datasets.subsets]]
  image_dir = "cat"
  [[datasets.subsets]]
  image_dir = "reg"
  class_tokens = "animal"
  is_reg = true
"""


def test_every_flag_has_a_fate_of_its_shape():
    shapes = {name: setting.is_switch for name, setting in SETTINGS.items()} | {"config_file": False}
    shapes |= {name: fate.switch for name, fate in (DIFFUSERS | ACCELERATE | KOHYA).items()}
    shapes |= {"zero3_init_flag": True, "zero3_save_16bit_model": True}  # after a script's name
    assert [flag for flag in FLAGS if shapes.get(flag.rstrip("=")) != ("=" not in flag)] == []
    assert [name for name, fate in KOHYA.items() if name in SETTINGS or fate_of(name) is not fate] == []
    assert [fate.to for fate in KOHYA.values() if isinstance(fate, Renamed) and fate.to not in SETTINGS] == []


def test_ignored_and_refused_flags_are_named(load, caplog):
    caplog.set_level(logging.INFO)

    def typed(kind):
        fates = {name: fate for name, fate in KOHYA.items() if isinstance(fate, kind)}
        return [f"--{name}{'' if fate.switch else ' s3cret'}" for name, fate in fates.items()]

    assert load(f"{LORA} {' '.join(typed(Ignored))} --zero3_init_flag") == load(LORA)
    assert [flag for flag in typed(Ignored) if flag.split()[0] not in caplog.text] == []
    for flag in typed(Refused):
        with pytest.raises(BadInput, match=f"{flag.split()[0]} is refused: (?!.*s3cret).{{20}}"):
            load(f"{LORA} {flag}")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (LORA, {"method": "lora", "rank": 4, "lora_alpha": 1, "learning_rate": 2e-6, "max_train_steps": 1600}),
        (LORA, {"train_text_encoder": True, "center_crop": True, "caption_extension": ".caption"}),
        (f"{LORA} --network_dim 32 --random_crop", {"rank": 32, "lora_alpha": 1, "center_crop": False}),
        (f"{LORA} --network_train_unet_only --unet_lr 1e-3", {"train_text_encoder": False, "text_encoder_lr": None}),
        (f"{LORA} --unet_lr 1e-3 --learning_rate 1e-5", {"learning_rate": 1e-3, "text_encoder_lr": 1e-5}),
        (f"{LORA} --text_encoder_lr 1e-5 0.00001", {"text_encoder_lr": 1e-5}),
        (f"{LORA} --text_encoder_lr 0", {"train_text_encoder": False}),
        (f"{LORA} --network_weights old.safetensors", {"method": "lora", "lora_alpha": None, "lora_layers": None}),
        (f"{LORA} --max_train_steps 9 --max_train_epochs 2", {"num_train_epochs": 2, "max_train_steps": 500}),
        (f"{LORA} --resolution 768,768 --lr_warmup_steps 0.1", {"resolution": 768, "lr_warmup_steps": 160}),
        (f"{LORA} --clip_skip 2 --min_snr_gamma 0.0 --loss_type l2 --max_timestep 1000", {"snr_gamma": None}),
        (f"{LORA} --optimizer_type AdamW8bit", {"use_8bit_adam": True, "adam_weight_decay": 0.01}),
        (
            f"{LORA} --optimizer_type Prodigy --optimizer_args betas=0.8,0.99 safeguard_warmup=True",
            {"adam_beta2": 0.99, "prodigy_safeguard_warmup": True, "prodigy_use_bias_correction": False},
        ),
        (f"{LORA} --v_parameterization", {"prediction_type": "v_prediction"}),
        (f"{FLUX} --model_type flux", {"guidance_scale": 3.5, "timestep_shift": 3, "weighting_scheme": "none"}),
        (
            f"{FLUX} --timestep_sampling shift --discrete_flow_shift 3.1582 --sigmoid_scale 1.3",
            {"timestep_shift": 3.1582, "weighting_scheme": "logit_normal", "logit_std": 1.3},
        ),
        (f"{FLUX} --timestep_sampling sigmoid --discrete_flow_shift 3", {"timestep_shift": 1}),
        (f"{FLUX} --timestep_sampling flux_shift", {"timestep_shift": None, "weighting_scheme": "logit_normal"}),
        ("sd3_train.py --sdpa --weighting_scheme uniform --logit_mean 1", {"timestep_shift": 1, "logit_mean": -1}),
        ("train_db.py --train_data_dir img", {"method": "full", "train_text_encoder": True}),
        ("train_db.py --stop_text_encoder_training -1", {"train_text_encoder": False}),
        ("sdxl_train.py --save_model_as safetensors", {"train_text_encoder": False, "export_single_file": True}),
    ],
)
def test_a_command_means_what_it_means_to_kohya(load, command, expected):
    assert load(command).model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{LORA} --network_module lycoris.kohya", "only a plain LoRA"),
        (f"{LORA} --optimizer_type Lion", "the optimizers are"),
        (f"{LORA} --optimizer_type Adafactor", "relative_step=False"),
        (f"{LORA} --optimizer_args d_coef=2", "d_coef=2 is not supported"),
        (f"{LORA} --text_encoder_lr 1e-5 2e-5", "contradicts"),
        (f"{LORA} --resolution 512,768", "--aspect_ratio_buckets 768,512"),
        (f"{LORA} --lr_warmup_steps 0.1 --max_train_epochs 3", "Give it in steps"),
        ("train_network.py --clip_skip 2", "last layer"),
        (f"{FLUX} --model_type chroma", "not translated"),
        ("sdxl_train_textual_inversion.py", "no embedding"),
    ],
)
def test_what_would_train_something_else_is_refused(load, command, message):
    with pytest.raises(BadInput, match=message):
        load(command)


def test_our_own_flags_keep_our_defaults(load):
    flags = "--rank 8 --text_encoder_lr 0"
    assert load(f"train_network.py {flags}") == load(flags) == load(f"{flags} --xformers")
    assert load("train_db.py") == load()


def test_a_config_file_equals_its_flags_and_yields_to_them(load, write, caplog):
    write("accelerate.yaml", "mixed_precision: fp16")
    write("prompts.txt", "# a comment\nsks dog --n blurry --w 512\n\nsks dog, in snow\n")
    write(
        "job.toml",
        'train_data_dir = "img"\nepoch = 3\nvae = ""\n[network]\nnetwork_dim = 8\nnetwork_args = []\nunet_lr = 1e-4\n'
        '[rest]\nflip_aug = true\ncolor_aug = false\nsample_prompts = "prompts.txt"\n',
    )
    settings = load("--config_file accelerate.yaml sdxl_train_network.py --config_file job --network_dim 2")
    flags = "--network_dim 2 --unet_lr 1e-4 --flip_aug --sample_prompts prompts.txt --mixed_precision fp16"
    assert settings == load(f"{LORA} {flags}")
    assert settings.validation_prompt == ("sks dog", "sks dog, in snow")
    assert "Ignoring epoch in job.toml" in caplog.text


def test_a_dataset_config_becomes_subjects(load, write):
    write("data.toml", DATASET)
    settings = load(f"{LORA} --dataset_config data.toml --resolution 512")
    subjects = [(each.instance_data_dir, each.instance_prompt, each.repeats) for each in settings.subjects]
    assert subjects == [("dog", "sks dog", 10), ("cat", None, 3)]
    assert (settings.resolution, settings.train_batch_size, settings.shuffle_caption) == (768, 2, True)
    assert (settings.reg_data_dir, settings.class_prompt, settings.train_data_dir) == ("reg", "animal", None)


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        ("--dataset_config", DATASET.replace("flip_aug = false", "flip_aug = true"), "flip_aug in .* differs"),
        ("--dataset_config --flip_aug", DATASET, "flip_aug in .* differs"),
        ("--dataset_config", DATASET.replace("flip_aug = false", "color_aug = true"), "color_aug in .* is refused"),
        ("--dataset_config", DATASET.replace("num_repeats", "num_repeat"), "Did you mean num_repeats"),
        ("--dataset_config", DATASET.replace("= 10", "= 1.000"), "ambiguous"),
        ("--dataset_config", DATASET.replace("[[datasets]]", "[datasets]"), r"as \[\[datasets\]\]"),
        ("--dataset_config", "network_dim = 4", "Is it a --config_file"),
        ("--config_file", DATASET, "with --dataset_config"),
        ("--config_file", "netwrok_dim = 4", "Did you mean network_dim"),
        ("--config_file", 'output_dir = "C:\\Users"', "line 1.*'single'"),
        ("--config", "network_dim = 4", "with --config_file"),
    ],
    ids=lambda value: value[:20].strip(),
)
def test_a_toml_that_cannot_be_followed_is_refused(load, write, flag, text, message):
    write("a.toml", text)
    first, _, rest = flag.partition(" ")
    with pytest.raises(BadInput, match=message):
        load(f"{first} a.toml {rest}")


@pytest.mark.parametrize(
    ("kind", "script", "layer"),
    [
        ("sd", "train_network.py", "proj_in"),
        ("sdxl", "sdxl_train_network.py", "ff_net_2"),
        ("sd3", "sd3_train_network.py", "adaLN_modulation"),
        ("flux", "flux_train_network.py", "modulation_lin"),
    ],
)
def test_a_command_trains_kohyas_layers(load, write, settings, photos, kind, script, layer):
    write("data.toml", f"[[datasets]]\n[[datasets.subsets]]\nimage_dir = '{photos}'\nclass_tokens = 'sks dog'")
    needed = ("pretrained_model_name_or_path", "output_dir", "work_dir", "resolution")
    paths = {name: value for name, value in settings(kind).items() if name in needed}
    loaded = load(f"{script} --dataset_config data.toml --max_train_steps 2", defaults=paths)
    [file] = train(**loaded.model_dump(exclude_unset=True)).glob("*kohya*.safetensors")
    with safe_open(file, "pt") as lora:
        names = list(lora.keys())
        assert any(lora.get_tensor(name).any() for name in names if layer in name and "lora_up" in name)
        assert any(name.startswith("lora_te") for name in names)


def test_named_folders_and_a_dataset_config_make_the_same_job(load, write, settings, photos, tmp_path):
    for folder in ("img/10_sks dog", "reg/1_dog"):
        shutil.copytree(photos, tmp_path / folder)
    write(
        "data.toml",
        '[[datasets]]\n[[datasets.subsets]]\nimage_dir = "img/10_sks dog"\nclass_tokens = "sks dog"\nnum_repeats = 10\n'
        '[[datasets.subsets]]\nimage_dir = "reg/1_dog"\nclass_tokens = "dog"\nis_reg = true',
    )
    paths = {name: settings()[name] for name in ("pretrained_model_name_or_path", "output_dir", "work_dir")}
    for data in ("--train_data_dir img --reg_data_dir reg", "--dataset_config data.toml"):
        loaded = load(f"flux_train_network.py {data} --max_train_epochs 2", defaults=paths)
        job = job_for(**loaded.model_dump(exclude_unset=True))
        assert job.settings.max_train_steps == 2 * 10 * 5
        assert set(prompts(job.subjects, job.settings)) == {"sks dog", "dog"}
