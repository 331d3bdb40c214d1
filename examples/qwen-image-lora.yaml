# A LoRA for Qwen-Image.
# Rate, batch and steps: the command in examples/dreambooth/README_qwen.md of github.com/huggingface/diffusers.
# The rank is its script's default.
pretrained_model_name_or_path: Qwen/Qwen-Image
instance_data_dir: photos
instance_prompt: a photo of sks dog
output_dir: runs/qwen-image-lora

rank: 4
learning_rate: 2e-4
global_batch_size: 4
max_train_steps: 500
validation_prompt: a photo of sks dog on a beach
