# A LoRA for Chroma. diffusers has no script for it, so these are the values of FLUX.2 klein's example.
pretrained_model_name_or_path: lodestones/Chroma1-HD
instance_data_dir: photos
instance_prompt: a photo of sks dog
output_dir: runs/chroma-lora

rank: 4
learning_rate: 1e-4
global_batch_size: 4
max_train_steps: 500
validation_prompt: a photo of sks dog on a beach
