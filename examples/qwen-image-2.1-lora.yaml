# A LoRA for Qwen-Image 2.1. diffusers has no script for it, so these are the values of Qwen-Image's example.
pretrained_model_name_or_path: Qwen/Qwen-Image-2.1
instance_data_dir: photos
instance_prompt: a photo of sks dog
output_dir: runs/qwen-image-2.1-lora

rank: 4
learning_rate: 2e-4
global_batch_size: 4
max_train_steps: 500
validation_prompt: a photo of sks dog on a beach
