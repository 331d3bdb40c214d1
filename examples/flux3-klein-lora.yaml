# A LoRA for the undistilled FLUX.3 klein. diffusers has no script for it, so the numbers are those for FLUX.2 klein.
pretrained_model_name_or_path: black-forest-labs/flux-3-image-klein-base
instance_data_dir: photos
instance_prompt: a photo of sks dog
output_dir: runs/flux3-klein-lora

rank: 4
learning_rate: 1e-4
global_batch_size: 4
max_train_steps: 500
validation_prompt: a photo of sks dog on a beach
