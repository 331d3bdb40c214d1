# A LoRA for FLUX.2 dev.
# Rate, batch and steps: the dev command in examples/dreambooth/README_flux2.md of github.com/huggingface/diffusers.
# The rank is its script's default.
pretrained_model_name_or_path: black-forest-labs/FLUX.2-dev
instance_data_dir: photos
instance_prompt: a photo of sks dog
output_dir: runs/flux2-dev-lora

rank: 4
learning_rate: 1e-4
global_batch_size: 4
max_train_steps: 500
validation_prompt: a photo of sks dog on a beach
