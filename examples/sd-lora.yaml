# A LoRA for Stable Diffusion 1.5.
# Rate and steps: the LoRA command in examples/dreambooth/README.md of github.com/huggingface/diffusers.
# The rank is its script's default.
pretrained_model_name_or_path: stable-diffusion-v1-5/stable-diffusion-v1-5
instance_data_dir: photos
instance_prompt: a photo of sks dog
output_dir: runs/sd-lora

rank: 4
learning_rate: 1e-4
max_train_steps: 500
validation_prompt: a photo of sks dog on a beach
