# A LoRA for FLUX.1 dev that keeps each photo's shape. Captions beside the photos are used if there are any.
# Rank, rate, steps and dropout: config/examples/train_lora_flux_24gb.yaml of github.com/ostris/ai-toolkit.
pretrained_model_name_or_path: black-forest-labs/FLUX.1-dev
instance_data_dir: photos
instance_prompt: a photo of sks dog
output_dir: runs/flux-lora

use_aspect_ratio_buckets: true
caption_dropout: 0.05

rank: 16
learning_rate: 1e-4
max_train_steps: 2000
validation_prompt: a photo of sks dog on a beach
