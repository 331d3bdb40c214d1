"""What becomes of each flag of kohya's scripts that is not itself a setting."""

from .fates import CACHED, SECRET, Combined, Fate, Ignored, Refused, Renamed

LISTS = {"optimizer_args", "lr_scheduler_args", "base_weights_multiplier"}


def _ignored(why: str, flags: str) -> dict[str, Fate]:
    """A flag that takes a value ends in "="."""
    return {flag.rstrip("="): Ignored(why, switch="=" not in flag) for flag in flags.split()}


def _refused(why: str, flags: str) -> dict[str, Fate]:
    """After a flag's "=" come the values, if any, that turn it off."""
    parts = [flag.partition("=") for flag in flags.split()]
    return {name: Refused(why, not sign, tuple(filter(None, off.split("|")))) for name, sign, off in parts}


_NOISE = "`--weighting_scheme`, `--logit_std` and `--timestep_shift`"
_OFF = ("0",)
_FILTERS = {"lanczos": "lanczos", "nearest": "nearest", "bilinear": "bilinear", "linear": "bilinear"}
_FILTERS |= {"bicubic": "bicubic", "cubic": "bicubic", "area": "box"}

KOHYA: dict[str, Fate] = {
    "ae": Renamed("pretrained_vae_model_name_or_path"),
    "alpha_mask": Renamed("masked_loss", "true"),
    "caption_dropout_rate": Renamed("caption_dropout"),
    "caption_extention": Renamed("caption_extension"),
    "conditioning_data_dir": Renamed("mask_data_dir"),
    "dataset_repeats": Renamed("repeats", unless=("1",)),
    "enable_bucket": Renamed("use_aspect_ratio_buckets", "true"),
    "flip_aug": Renamed("random_flip", "true"),
    "fp8_base_unet": Renamed("fp8_base", "true"),
    "learning_rate_te": Renamed("text_encoder_lr"),
    "learning_rate_te1": Renamed("text_encoder_lr"),
    "learning_rate_te2": Renamed("text_encoder_lr"),
    "log_with": Renamed("report_to"),
    "lr_scheduler_num_cycles": Renamed("lr_num_cycles", unless=("1",)),
    "lr_scheduler_power": Renamed("lr_power", unless=("1",)),
    "min_snr_gamma": Renamed("snr_gamma", unless=_OFF),
    "network_alpha": Renamed("lora_alpha"),
    "network_dim": Renamed("rank"),
    "network_dropout": Renamed("lora_dropout", unless=_OFF),
    "network_train_unet_only": Renamed("train_text_encoder", "false"),
    "network_weights": Renamed("pretrained_lora_name_or_path"),
    "random_crop": Renamed("center_crop", "false"),
    "resize_interpolation": Renamed("image_interpolation_mode", words=tuple(_FILTERS.items())),
    "sample_every_n_epochs": Renamed("validation_epochs", unless=_OFF),
    "sample_every_n_steps": Renamed("validation_steps", unless=_OFF),
    "save_every_n_steps": Renamed("checkpointing_steps", unless=_OFF),
    "save_precision": Renamed("export_dtype", words=(("float", "fp32"), ("fp16", "fp16"), ("bf16", "bf16"))),
    "t5xxl_max_token_length": Renamed("max_sequence_length"),
    "torch_compile": Renamed("compile", "on"),
    "training_shift": Renamed("timestep_shift"),
    "v_parameterization": Renamed("prediction_type", "v_prediction"),
    "vae": Renamed("pretrained_vae_model_name_or_path"),
    "clip_skip": Combined("Nothing: above 1 it is refused for SD 1.x and 2.x, and other models never use it"),
    "dataset_config": Combined("`--subjects`, and the settings that the file's subsets share"),
    "discrete_flow_shift": Combined(_NOISE),
    "max_train_epochs": Combined("`--num_train_epochs`, which then beats `--max_train_steps`"),
    "model_type": Combined("Nothing: any but kohya's default is refused"),
    "network_module": Combined("`--method lora`. Modules that are not a plain LoRA are refused"),
    "optimizer_args": Combined("The `--adam_` and `--prodigy_` settings"),
    "optimizer_type": Combined("`--optimizer` and `--use_8bit_adam`"),
    "sample_prompts": Combined("`--validation_prompt`, once for each prompt in the file"),
    "save_model_as": Combined("`--export_single_file`, for a full fine-tune. Files are always safetensors"),
    "sigmoid_scale": Combined(_NOISE),
    "stop_text_encoder_training": Combined("`--no_train_text_encoder` if it is -1. A step to stop at is refused"),
    "timestep_sampling": Combined(_NOISE),
    "unet_lr": Combined("`--learning_rate`. That flag then sets the text encoders' rate"),
    **_ignored(
        CACHED,
        "cache_info cache_latents_to_disk cache_text_encoder_outputs cache_text_encoder_outputs_to_disk "
        "skip_cache_check skip_latents_validity_check text_encoder_batch_size= use_t5xxl_cache_only vae_batch_size= "
        "max_data_loader_n_workers= persistent_data_loader_workers",
    ),
    **_ignored("PyTorch's own fused attention is always used", "diffusers_xformers mem_eff_attn sdpa xformers"),
    **_ignored(
        "the planner fits the job to the GPUs, and chooses each part's precision",
        "blocks_to_swap= blockwise_fused_optimizers cpu_offload_checkpointing disable_mmap_load_safetensors "
        "double_blocks_to_swap= fp16_master_weights_and_gradients full_bf16 full_fp16 fused_backward_pass "
        "fused_optimizer_groups= highvram lowram mem_eff_save no_half_vae single_blocks_to_swap= split_mode "
        "t5xxl_device= t5xxl_dtype= ddp_gradient_as_bucket_view ddp_static_graph ddp_timeout= deepspeed",
    ),
    **_ignored(
        "text encoders and tokenizers come from the model, or from --base_pipeline where it lacks them",
        "clip_g= clip_l= t5xxl= tokenizer_cache_dir=",
    ),
    **_ignored("the model's or the LoRA's own file tells this", "dim_from_weights v2"),
    **_ignored("CLIP reads 75 tokens of a caption, and longer ones are named in a warning", "max_token_length="),
    **_ignored(
        "buckets have about the area of --resolution, unless --aspect_ratio_buckets lists them",
        "bucket_no_upscale bucket_reso_steps= max_bucket_reso= min_bucket_reso=",
    ),
    **_ignored(
        "the result's files have fixed names, so give each run an --output_dir of its own",
        "output_name= save_clip save_t5xxl use_safetensors",
    ),
    **_ignored(
        "whole states are saved by --checkpointing_steps, and kept by --checkpoints_total_limit",
        "save_every_n_epochs= save_last_n_epochs= save_last_n_epochs_state= save_last_n_steps= "
        "save_last_n_steps_state= save_n_epoch_ratio= save_state save_state_on_train_end",
    ),
    **_ignored(
        "the result's metadata is written from the run's settings",
        "metadata_author= metadata_description= metadata_is_negative_embedding= metadata_license= "
        "metadata_merged_from= metadata_preprocessor= metadata_tags= metadata_thumbnail= metadata_title= "
        "metadata_trigger_phrase= metadata_usage_hint= training_comment=",
    ),
    **_ignored("previews begin before the first step, with the model's scheduler", "sample_at_first sample_sampler="),
    **_ignored(
        "logs go to the standard streams, and W&B takes its names from WANDB_PROJECT and WANDB_NAME",
        "console_log_file= console_log_level= console_log_simple log_config log_prefix= log_tracker_config= "
        "log_tracker_name= wandb_run_name=",
    ),
    **_ignored(
        "it only tunes a feature that is not supported",
        "async_upload base_weights_multiplier= huber_c= huber_scale= huber_schedule= huggingface_path_in_repo= "
        "huggingface_repo_type= huggingface_repo_visibility= ip_noise_gamma_random_strength learning_rate_te3= "
        "lr_scheduler_args= lr_scheduler_timescale= max_validation_steps= multires_noise_discount= "
        "skip_until_initial_step token_warmup_min= validate_every_n_epochs= validate_every_n_steps= validation_seed=",
    ),
    **_refused(f"{SECRET}. Set HF_TOKEN or WANDB_API_KEY", "huggingface_token= wandb_api_key="),
    **_refused(
        "only the export is uploaded. Use --push_to_hub and --hub_model_id",
        "huggingface_repo_id= save_state_to_huggingface",
    ),
    **_refused(
        "kohya's states cannot be read. Start from the weights, with --network_weights or as the base model",
        "initial_epoch=1 initial_step=0 resume= resume_from_huggingface",
    ),
    **_refused(
        "the loss is the squared error, weighted by --min_snr_gamma or --weighting_scheme. Leave it out",
        "debiased_estimation_loss loss_type=l2 scale_v_pred_loss_like_noise_pred v_pred_like_loss=0",
    ),
    **_refused("flow models learn the velocity, which is raw. Use that", "model_prediction_type=raw"),
    **_refused(
        "noise follows the model's whole schedule, with at most a fixed --noise_offset. Leave it out",
        "adaptive_noise_scale=0 ip_noise_gamma=0 max_timestep=1000 min_timestep=0 multires_noise_iterations=0 "
        "noise_offset_random_strength zero_terminal_snr",
    ),
    **_refused(
        "captions are varied only by --shuffle_caption, --keep_tokens, --caption_prefix and --caption_dropout",
        "caption_dropout_every_n_epochs=0 caption_separator=, caption_suffix= caption_tag_dropout_rate=0 "
        "clip_g_dropout_rate=0 clip_l_dropout_rate=0 enable_wildcard keep_tokens_separator= secondary_separator= "
        "t5_dropout_rate=0 token_warmup_step=0 weighted_captions",
    ),
    **_refused(
        "the model is run as its stock pipeline runs it, so that the result works there. Leave it out",
        "apply_lg_attn_mask apply_t5_attn_mask enable_scaled_pos_embed no_token_padding pos_emb_random_crop_rate=0",
    ),
    **_refused("photos are only cropped and flipped. Leave it out", "color_aug face_crop_aug_range="),
    **_refused("captions come from files beside the photos, or from a metadata.jsonl", "dataset_class= in_json="),
    **_refused("put the photos to hold out in a folder, and give that as --validation_data_dir", "validation_split=0"),
    **_refused(
        "only a plain LoRA is trained, on the layers that --lora_layers names. Leave it out",
        "network_args= network_multiplier=1 scale_weight_norms=0",
    ),
    **_refused("merge those weights into the base model first", "base_weights="),
    **_refused(
        "all of the denoiser trains, at one rate, and of the text encoders only CLIP can. Leave it out",
        "block_lr= network_train_text_encoder_only num_last_block_to_freeze=0 train_t5xxl",
    ),
    **_refused("the optimizers are AdamW, Adafactor and Prodigy", "use_lion_optimizer"),
    **_refused(
        "only the shapes of --lr_scheduler are supported. Leave it out",
        "lr_decay_steps=0 lr_scheduler_min_lr_ratio=0 lr_scheduler_type=",
    ),
    **_refused("ControlNets are not supported. Leave it out", "controlnet_model_name_or_path="),
    **_refused("`dreamfleet plan` shows the settings and photos without training", "debug_dataset output_config"),
    **_refused("the result always says how it was trained, prompts included. Leave it out", "no_metadata"),
}
