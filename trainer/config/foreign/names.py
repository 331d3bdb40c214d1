"""What becomes of each flag of diffusers' scripts and `accelerate launch` that is not itself a setting."""

from ..groups.data import COLUMN
from .fates import CACHED, SECRET, Fate, Ignored, Refused, Renamed
from .kohya import KOHYA

FSDP = "FSDP is not supported, and ZeRO does the same"
_FP8 = "fp8 is only for a LoRA's frozen base. Use --fp8_matmul for speed, or --fp8_base to save memory"
_DEEPFLOYD = "it is for DeepFloyd IF, which is not supported. Leave it out"
_FOURTH = "no supported model has a fourth text encoder"
_OWN_PREVIEWS = "previews are drawn by the model that is being trained, in --num_inference_steps steps"
_TPU = "TPUs are not supported. Run on NVIDIA GPUs"
_SHARDS = "only data parallelism is supported. --zero_stage 3 shards a model that is too large for one GPU"
_RENDEZVOUS = "the nodes always meet at --main_process_ip and --main_process_port"
_WORKER = "dreamfleet starts its own workers"
_LOGS = "all output goes to the standard streams"
_COMPILE = "blocks are compiled one by one, with static shapes"
_NVME = "offloading to NVMe is not supported. Offload to cpu"
_FILTER = "list the nodes to use in --hostfile, and the GPUs in --gpu_ids"

DIFFUSERS: dict[str, Fate] = {
    "concepts_list": Renamed("subjects"),
    "cond_image_column": Renamed("reference_data_dir", prefix=COLUMN),
    "pretrained_vae_name_or_path": Renamed("pretrained_vae_model_name_or_path"),
    "save_steps": Renamed("checkpointing_steps"),
    "upcast_before_saving": Renamed("export_dtype", "fp32"),
    "cache_dir": Ignored("downloads go to HF_HOME, and caches to --work_dir"),
    "cache_latents": Ignored(CACHED, switch=True),
    "dataloader_num_workers": Ignored("photos are read once, before training"),
    "do_fp8_training": Ignored(
        "the base is stored in int8 when memory demands. For fp8 products, on Ada and later, add --fp8_matmul",
        switch=True,
    ),
    "enable_xformers_memory_efficient_attention": Ignored("PyTorch's own fused attention is always used", switch=True),
    "fsdp_text_encoder": Ignored(CACHED, switch=True),
    "local_rank": Ignored(_WORKER),
    "offload": Ignored(CACHED, switch=True),
    "output_kohya_format": Ignored("every LoRA is also written in kohya's format", switch=True),
    "pre_compute_text_embeddings": Ignored(CACHED, switch=True),
    "pretrained_text_encoder_4_name_or_path": Ignored(_FOURTH),
    "pretrained_tokenizer_4_name_or_path": Ignored(_FOURTH),
    "prior_generation_precision": Ignored("class images are generated at the precision of training"),
    "remote_text_encoder": Ignored(CACHED, switch=True),
    "set_grads_to_none": Ignored("gradients' memory is managed for you", switch=True),
    "skip_final_inference": Ignored("previews, if any, always include the last step", switch=True),
    "skip_save_text_encoder": Ignored("a full fine-tune is always exported as a whole pipeline", switch=True),
    "use_auth_token": Ignored("HF_TOKEN or the token from `hf auth login` is always used", switch=True),
    "validation_model_path": Ignored(_OWN_PREVIEWS),
    "validation_num_inference_steps": Ignored(_OWN_PREVIEWS),
    "validation_scheduler": Ignored("previews use the model's own scheduler"),
    "bnb_quantization_config_path": Refused(
        "bitsandbytes is not supported. --base_precision nf4 or int8 quantises a LoRA's base"
    ),
    "class_labels_conditioning": Refused(_DEEPFLOYD),
    "do_edm_style_training": Refused("EDM is not supported. Leave it out, and use a standard model", switch=True),
    "enable_npu_flash_attention": Refused("NPUs are not supported. Leave it out, and run on NVIDIA GPUs", switch=True),
    "final_validation_prompt": Refused("use --validation_prompt, which is also previewed after the last step"),
    "hub_token": Refused(f"{SECRET}. Set HF_TOKEN, or run `hf auth login`"),
    "lora_blocks": Refused("name the layers in full, as in --lora_layers transformer_blocks.12.attn.to_q"),
    "text_encoder_out_layers": Refused(
        "the stock pipeline reads fixed layers, so training on others would not match it. Leave it out",
        unless=("9 18 27",),
    ),
    "text_encoder_use_attention_mask": Refused(_DEEPFLOYD, switch=True),
    "tokenizer_max_length": Refused(
        "CLIP reads 77 tokens. For other encoders use --max_sequence_length", unless=("77",)
    ),
    "tokenizer_name": Refused("the export must hold its own tokenizer. Put yours in the model's tokenizer/ folder"),
    "use_dora": Refused("DoRA is not supported. Leave it out to train a plain LoRA", switch=True),
    "vae_encode_mode": Refused("references are encoded as the pipeline does it. Leave it out", unless=("mode",)),
    "validation_images": Refused(_DEEPFLOYD),
}

ACCELERATE: dict[str, Fate] = {
    "deepspeed_hostfile": Renamed("hostfile"),
    "dynamo_backend": Renamed("compile", words=(("no", "off"), ("inductor", "on"))),
    "gradient_clipping": Renamed("max_grad_norm"),
    "mpirun_hostfile": Renamed("hostfile"),
    "debug": Ignored("a failed worker's error is always shown", switch=True),
    "deepspeed_multinode_launcher": Ignored("there is no ssh: run the same command on every node"),
    "downcast_bf16": Ignored("it only affects TPUs", switch=True),
    "dynamo_mode": Ignored(_COMPILE),
    "dynamo_use_dynamic": Ignored(_COMPILE, switch=True),
    "dynamo_use_fullgraph": Ignored(_COMPILE, switch=True),
    "dynamo_use_regional_compilation": Ignored(_COMPILE, switch=True),
    "enable_cpu_affinity": Ignored("binding to cores is left to the scheduler", switch=True),
    "log_dir": Ignored(_LOGS),
    "main_training_function": Ignored(_WORKER),
    "module": Ignored(_WORKER, switch=True),
    "monitor_interval": Ignored(_WORKER),
    "multi_gpu": Ignored("every visible GPU is used", switch=True),
    "no_python": Ignored(_WORKER, switch=True),
    "no_tpu_cluster": Ignored("it only affects TPUs", switch=True),
    "num_cpu_threads_per_process": Ignored("the cores are shared among the workers, unless OMP_NUM_THREADS is set"),
    "quiet": Ignored("a failed worker's error is shown once", switch=True),
    "rdzv_backend": Ignored(_RENDEZVOUS),
    "rdzv_conf": Ignored(_RENDEZVOUS),
    "role": Ignored(_WORKER),
    "same_network": Ignored(_RENDEZVOUS, switch=True),
    "tee": Ignored(_LOGS),
    "use_deepspeed": Ignored("DeepSpeed is used whenever --zero_stage is above 0", switch=True),
    "zero3_init_flag": Ignored("weights always stream straight into their shards"),
    "zero3_save_16bit_model": Ignored("whole weights are always exported, at --export_dtype"),
    "aws_access_key_id": Refused(f"{SECRET}. Set AWS_ACCESS_KEY_ID"),
    "aws_secret_access_key": Refused(f"{SECRET}. Set AWS_SECRET_ACCESS_KEY"),
    "deepspeed_exclusion_filter": Refused(_FILTER),
    "deepspeed_inclusion_filter": Refused(_FILTER),
    "deepspeed_moe_layer_cls_names": Refused("no supported model is a mixture of experts. Leave it out"),
    "env": Refused(_TPU),
    "max_restarts": Refused("restarting is the scheduler's job. On exit code 75, run the command again", unless=("0",)),
    "offload_optimizer_nvme_path": Refused(_NVME, unless=("none",)),
    "offload_param_nvme_path": Refused(_NVME, unless=("none",)),
    "tpu": Refused(_TPU, switch=True),
    "tpu_cluster": Refused(_TPU, switch=True),
    "tpu_use_sudo": Refused(_TPU, switch=True),
    "use_fsdp": Refused(FSDP, switch=True),
    "use_megatron_lm": Refused(_SHARDS, switch=True),
    "use_parallelism_config": Refused(_SHARDS, switch=True),
    "vm": Refused(_TPU),
}

BY_PREFIX: dict[str, Fate] = {
    "fp8_": Refused(_FP8),
    "fsdp_": Refused(FSDP),
    "megatron_lm_": Refused(_SHARDS),
    "parallelism_config_": Refused(_SHARDS),
}

SHORT = {"module": "-m", "quiet": "-q", "tee": "-t"}


def fate_of(name: str) -> Fate | None:
    by_prefix = (fate for prefix, fate in BY_PREFIX.items() if name.startswith(prefix))
    return DIFFUSERS.get(name) or ACCELERATE.get(name) or KOHYA.get(name) or next(by_prefix, None)
