# A LoRA for FLUX.1 dev, with Prodigy finding the rate.
# Optimizer, batch, steps and resolution: the LoRA command in examples/dreambooth/README_flux.md of
# github.com/huggingface/diffusers. The rank is its script's default.
pretrained_model_name_or_path: black-forest-labs/FLUX.1-dev
instance_data_dir: photos
instance_prompt: a photo of sks dog
output_dir: runs/flux-lora-prodigy

rank: 4
resolution: 512
optimizer: prodigy
learning_rate: 1.0
global_batch_size: 4
max_train_steps: 500
validation_prompt: a photo of sks dog on a beach
