"""accelerate's YAML and DeepSpeed's JSON, read as settings."""

import json

import pytest

from trainer.base.errors import BadInput

OLD_ACCELERATE = """\
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config: {zero_stage: 2, gradient_accumulation_steps: 3, gradient_clipping: 0.5, zero3_init_flag: true,
  offload_optimizer_device: cpu, offload_param_device: cpu, offload_param_nvme_path: none}
mixed_precision: fp16
num_processes: 6
num_machines: 2
machine_rank: 1
main_process_ip: node-a
main_process_port: null
main_training_function: main
rdzv_backend: static
same_network: true
dynamo_backend: 'NO'
downcast_bf16: 'no'
gpu_ids: all
fsdp_config: {}
megatron_lm_config: {}
commands: null
tpu_env: []
tpu_use_cluster: false
tpu_use_sudo: false
use_cpu: false
"""
WITH_FILE = "distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config:\n  deepspeed_config_file: ./ds.json\n"
ZERO3 = {
    "fp16": {"enabled": True, "loss_scale": 0, "loss_scale_window": 500, "hysteresis": 2, "min_loss_scale": 1},
    "zero_optimization": {"stage": 3, "overlap_comm": True, "reduce_bucket_size": 2e8, "stage3_max_live_parameters": 1},
    "train_batch_size": 12,
    "train_micro_batch_size_per_gpu": 3,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.7,
    "steps_per_print": 100,
}


def chosen(settings):
    required = {"pretrained_model_name_or_path", "instance_data_dir", "instance_prompt", "output_dir"}
    return settings.model_dump(exclude_unset=True, exclude=required)


def test_an_accelerate_config(load, write):
    write("accelerate.yaml", OLD_ACCELERATE)
    assert chosen(load("--config_file accelerate.yaml")) == {
        "zero_stage": 2,
        "gradient_accumulation_steps": 3,
        "max_grad_norm": 0.5,
        "offload_optimizer_device": "cpu",
        "offload_param_device": "cpu",
        "mixed_precision": "fp16",
        "num_processes": 6,
        "num_machines": 2,
        "machine_rank": 1,
        "main_process_ip": "node-a",
    }


def test_a_deepspeed_config_is_found_in_the_working_folder_and_then_beside_its_accelerate_config(load, write):
    write("configs/accelerate.yaml", WITH_FILE)
    write("configs/ds.json", json.dumps(ZERO3))
    assert chosen(load("--config_file configs/accelerate.yaml")) == {
        "mixed_precision": "fp16",
        "zero_stage": 3,
        "global_batch_size": 12,
        "train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.7,
        "num_processes": 2,
    }
    write("ds.json", '{"zero_optimization": {"stage": 1}}')
    assert load("--config_file configs/accelerate.yaml").zero_stage == 1


def test_auto_values_are_left_to_the_settings(load, write, caplog):
    config = {
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.8, 0.9], "weight_decay": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": 10}},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}},
        "train_batch_size": "auto",
    }
    write("ds.json", json.dumps(config))
    assert chosen(load("--deepspeed_config_file ds.json --learning_rate 1e-5")) == {
        "optimizer": "adamw",
        "learning_rate": 1e-5,
        "adam_beta1": 0.8,
        "adam_beta2": 0.9,
        "lr_scheduler": "linear",
        "lr_warmup_steps": 10,
        "zero_stage": 2,
        "offload_optimizer_device": "cpu",
    }
    assert "contradicts" not in caplog.text


def test_flags_win_and_each_contradiction_is_named(load, write, caplog):
    write("ds.json", json.dumps(ZERO3))
    settings = load("--deepspeed_config_file ds.json --mixed_precision bf16 --train_batch_size 1 --max_grad_norm .70")
    assert (settings.mixed_precision, settings.train_batch_size, settings.global_batch_size) == ("bf16", 1, None)
    assert "--mixed_precision (bf16) contradicts fp16.enabled in ds.json (fp16), and wins." in caplog.messages
    assert "train_batch_size in ds.json (12) is therefore not used." in caplog.messages
    assert "max_grad_norm" not in caplog.text


@pytest.mark.parametrize(
    ("accelerate", "deepspeed", "message"),
    [
        ("mixed_precision: bf16", {}, "mixed_precision in a.yaml (bf16) contradicts fp16.enabled in ds.json"),
        ("", {"bf16": {"enabled": True}}, "fp16.enabled in ds.json (fp16) contradicts bf16.enabled"),
        ("", {"train_batch_size": 16}, "num_processes in a.yaml (2), which is 12"),
        ("", {"zero_optimisation": {"stage": 2}}, "Did you mean zero_optimization?"),
        ("", {"zero_optimization": {"stge": 2}}, "Did you mean stage?"),
        ("", {"zero_optimization": {"offload_param": "cpu"}}, 'should be a section, such as {"device"'),
        ("", {"zero_optimization": {"offload_param": {"device": "nvme"}}}, "offload_param.device in ds.json is 'nvme'"),
        ("", {"optimizer": {"type": "Lamb"}}, "Lamb, which is not supported"),
        ("", {"scheduler": {"type": "OneCycle"}}, "--lr_scheduler"),
        ("", {"amp": {"enabled": True}}, "amp.enabled in ds.json is not supported"),
        ("num_proceses: 2", {}, "Did you mean num_processes?"),
        ("compute_environment: AMAZON_SAGEMAKER", {}, "LOCAL_MACHINE"),
    ],
)
def test_configs_that_are_refused(load, write, accelerate, deepspeed, message):
    write("a.yaml", WITH_FILE + accelerate)
    write("ds.json", json.dumps(ZERO3 | deepspeed))
    with pytest.raises(BadInput) as error:
        load("--config_file a.yaml")
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("fsdp", "flags"),
    [
        (
            "{fsdp_sharding_strategy: FULL_SHARD, fsdp_offload_params: true, fsdp_activation_checkpointing: true}",
            "--zero_stage 3 --offload_optimizer_device cpu --offload_param_device cpu --gradient_checkpointing",
        ),
        ("{fsdp_sharding_strategy: SHARD_GRAD_OP, fsdp_offload_params: false}", "--zero_stage 2"),
        ("{fsdp_version: 2, fsdp_reshard_after_forward: true}", "--zero_stage 3"),
    ],
)
def test_fsdp_is_refused_with_the_zero_flags_that_do_the_same(load, write, fsdp, flags):
    write("a.yaml", f"distributed_type: FSDP\nmixed_precision: bf16\nfsdp_config: {fsdp}")
    with pytest.raises(BadInput, match="FSDP is not supported") as error:
        load("--config_file a.yaml")
    advice = str(error.value).rpartition("use: ")[2].removesuffix(".")
    assert advice == f"{flags} --mixed_precision bf16"
    assert load(advice).zero_stage in (2, 3)


def test_an_accelerate_config_is_not_taken_for_ours(load, write):
    write("a.yaml", OLD_ACCELERATE)
    with pytest.raises(BadInput, match="Give it with --config_file"):
        load("--config a.yaml")
