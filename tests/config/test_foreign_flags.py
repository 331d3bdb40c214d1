"""Every flag of diffusers' DreamBooth scripts and of `accelerate launch` is supported, ignored or refused."""

import ast
import logging
from importlib.util import find_spec
from pathlib import Path

import pytest

from trainer.base.errors import BadInput
from trainer.config.fields import SETTINGS
from trainer.config.foreign.fates import Renamed
from trainer.config.foreign.names import ACCELERATE, BY_PREFIX, DIFFUSERS, fate_of
from trainer.parsing.configs import FILES

words = str.split

# A flag that takes a value ends in "=". The scripts are those for SD, SDXL, SD3, FLUX.1 and FLUX.2, full and LoRA.
SUPPORTED = words("""
adam_beta1= adam_beta2= adam_epsilon= adam_weight_decay= adam_weight_decay_text_encoder= allow_tf32
aspect_ratio_buckets= caption_column= caption_dropout= center_crop checkpointing_steps= checkpoints_total_limit=
class_data_dir= class_prompt= dataset_config_name= dataset_name= gradient_accumulation_steps= gradient_checkpointing
guidance_scale= hub_model_id= image_column= image_interpolation_mode= instance_data_dir= instance_prompt=
learning_rate= logging_dir= logit_mean= logit_std= lora_alpha= lora_dropout= lora_layers= lr_num_cycles= lr_power=
lr_scheduler= lr_warmup_steps= max_grad_norm= max_sequence_length= max_train_steps= mixed_precision= mode_scale=
num_class_images= num_train_epochs= num_validation_images= offset_noise optimizer= output_dir= precondition_outputs
pretrained_model_name_or_path= pretrained_vae_model_name_or_path= prior_loss_weight= prodigy_beta3= prodigy_decouple
prodigy_safeguard_warmup prodigy_use_bias_correction push_to_hub random_flip rank= repeats= report_to= resolution=
resume_from_checkpoint= revision= sample_batch_size= scale_lr seed= snr_gamma= text_encoder_lr= train_batch_size=
train_text_encoder upcast_before_saving use_8bit_adam use_aspect_ratio_buckets validation_epochs= validation_prompt=
validation_steps= variant= weighting_scheme= with_prior_preservation concepts_list= config_file= cpu
deepspeed_config_file= deepspeed_hostfile= dynamo_backend= gpu_ids= gradient_clipping= machine_rank= main_process_ip=
main_process_port= mpirun_hostfile= num_machines= num_processes= offload_optimizer_device= offload_param_device=
zero_stage= pretrained_vae_name_or_path= save_steps= cond_image_column=
""")
IGNORED = words("""
cache_dir= cache_latents dataloader_num_workers= enable_xformers_memory_efficient_attention fsdp_text_encoder
local_rank= offload output_kohya_format pre_compute_text_embeddings prior_generation_precision= remote_text_encoder
set_grads_to_none skip_final_inference skip_save_text_encoder use_auth_token validation_scheduler= debug
deepspeed_multinode_launcher= downcast_bf16 dynamo_mode= dynamo_use_dynamic dynamo_use_fullgraph
dynamo_use_regional_compilation enable_cpu_affinity log_dir= main_training_function= module monitor_interval=
multi_gpu no_python no_tpu_cluster num_cpu_threads_per_process= quiet rdzv_backend= rdzv_conf= role= same_network tee=
use_deepspeed zero3_init_flag= zero3_save_16bit_model= do_fp8_training validation_model_path=
validation_num_inference_steps= pretrained_text_encoder_4_name_or_path= pretrained_tokenizer_4_name_or_path=
""")
REFUSED = words("""
bnb_quantization_config_path= class_labels_conditioning= do_edm_style_training
vae_encode_mode=
enable_npu_flash_attention final_validation_prompt= hub_token= lora_blocks= text_encoder_out_layers=
text_encoder_use_attention_mask tokenizer_max_length= tokenizer_name= use_dora validation_images= aws_access_key_id=
aws_secret_access_key= deepspeed_exclusion_filter= deepspeed_inclusion_filter= deepspeed_moe_layer_cls_names= env=
max_restarts= offload_optimizer_nvme_path= offload_param_nvme_path= tpu tpu_cluster tpu_use_sudo use_fsdp
use_megatron_lm use_parallelism_config vm= fp8_backend= fp8_use_autocast_during_eval fsdp_version=
megatron_lm_tp_degree= parallelism_config_tp_size=
""")
LISTED = {flag.rstrip("=") for flag in (*SUPPORTED, *IGNORED, *REFUSED)}


def typed(flag):
    return f"--{flag[:-1]} s3cret" if flag.endswith("=") else f"--{flag}"


def test_supported_flags_are_settings_of_the_same_shape():
    shapes = {name: setting.is_switch for name, setting in SETTINGS.items()} | dict.fromkeys(FILES, False)
    for name, fate in (DIFFUSERS | ACCELERATE).items():
        if isinstance(fate, Renamed) and fate.to in SETTINGS:
            shapes[name] = fate.switch
    assert [flag for flag in SUPPORTED if shapes.get(flag.rstrip("=")) != (not flag.endswith("="))] == []


def test_ignored_flags_change_nothing_and_say_so(load, caplog):
    caplog.set_level(logging.INFO)
    assert load(" ".join(map(typed, IGNORED)) + " -q -t 3") == load()
    assert [flag for flag in IGNORED if f"--{flag.rstrip('=')}" not in caplog.text] == []


@pytest.mark.parametrize("flag", REFUSED)
def test_refused_flags_give_a_reason_and_never_their_value(load, flag):
    with pytest.raises(BadInput, match=f"--{flag.rstrip('=')} is refused: .{{20}}") as error:
        load(typed(flag))
    assert "s3cret" not in str(error.value)


def test_the_lists_hold_every_flag_of_the_installed_accelerate_and_of_our_tables():
    source = Path(find_spec("accelerate").origin).parent / "commands/launch.py"
    calls = [node for node in ast.walk(ast.parse(source.read_text())) if isinstance(node, ast.Call)]
    calls = [call for call in calls if getattr(call.func, "attr", "") == "add_argument"]
    names = [getattr(word, "value", "") for call in calls for word in call.args]
    theirs = {word[2:] for word in names if word.startswith("--") and not word[2:].startswith(tuple(BY_PREFIX))}
    assert len(theirs) > 40
    assert (theirs - {"help"} | set(DIFFUSERS) | set(ACCELERATE)) - LISTED == set()


def test_no_setting_is_also_listed_as_foreign():
    assert [name for name in DIFFUSERS | ACCELERATE if name in SETTINGS and fate_of(name)] == []


def test_translated_flags(load):
    settings = load("--gradient_clipping 0.5 --dynamo_backend INDUCTOR --upcast_before_saving --deepspeed_hostfile h")
    assert (settings.max_grad_norm, settings.compile, settings.export_dtype) == (0.5, "on", "fp32")
    assert settings.hostfile == "h"
    with pytest.raises(BadInput, match=r"--max_grad_norm \(1\) contradicts --gradient_clipping \(0.5\)"):
        load("--gradient_clipping 0.5 --max_grad_norm 1")


def test_a_refused_flag_may_ask_for_what_happens_anyway(load, write):
    write("job.yaml", "use_dora: false\ntokenizer_max_length: 77")
    assert load("--config job.yaml --max_restarts 0 --text_encoder_out_layers 9 18 27") == load()


def test_a_whole_accelerate_command(load):
    settings = load(
        "--use_deepspeed --zero_stage=2 --gradient_accumulation_steps=2 --offload_param_device=cpu "
        "--offload_optimizer_device=cpu --multi_gpu train_dreambooth.py --use_auth_token --with_prior_preservation "
        "--class_data_dir=c --class_prompt='[v] boots' --gradient_accumulation_steps=2 --mixed_precision=fp16"
    )
    assert (settings.zero_stage, settings.offload_optimizer_device, settings.method) == (2, "cpu", "full")
    assert (settings.class_prompt, settings.gradient_accumulation_steps) == ("[v] boots", 2)


def test_the_scripts_name_chooses_lora(load):
    assert load("examples/train_dreambooth_lora_flux.py --optimizer adamW").method == "lora"
    assert load("lora/train_dreambooth.py").method == "full"
