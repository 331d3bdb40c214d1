# A LoRA for SDXL.
# Rate, batch and steps: examples/dreambooth/README_sdxl.md of github.com/huggingface/diffusers.
# The rank is its script's default.
pretrained_model_name_or_path: stabilityai/stable-diffusion-xl-base-1.0
instance_data_dir: photos
instance_prompt: a photo of sks dog
output_dir: runs/sdxl-lora

rank: 4
learning_rate: 1e-4
global_batch_size: 4
max_train_steps: 500
validation_prompt: a photo of sks dog on a beach
