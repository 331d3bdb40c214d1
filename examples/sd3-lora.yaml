# A LoRA for Stable Diffusion 3. For 3.5, change only the model.
# Rate, batch, steps and resolution: the LoRA command in examples/dreambooth/README_sd3.md of
# github.com/huggingface/diffusers. The rank is its script's default.
pretrained_model_name_or_path: stabilityai/stable-diffusion-3-medium-diffusers
instance_data_dir: photos
instance_prompt: a photo of sks dog
output_dir: runs/sd3-lora

rank: 4
resolution: 512
learning_rate: 4e-4
global_batch_size: 4
max_train_steps: 500
validation_prompt: a photo of sks dog on a beach
