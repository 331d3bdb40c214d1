# A LoRA for Krea 2. Train it on Raw, and use it with Raw or Turbo.
# Rank, rate and steps: the command in examples/dreambooth/README_krea2.md of github.com/huggingface/diffusers.
# Each GPU takes one photo a step.
pretrained_model_name_or_path: krea/Krea-2-Raw
instance_data_dir: photos
instance_prompt: a photo of sks dog
output_dir: runs/krea2-lora

rank: 32
learning_rate: 3e-4
max_train_steps: 1000
validation_prompt: a photo of sks dog on a beach
