# Teach FLUX.1 Kontext an edit. `before` and `after` hold pictures of the same names.
pretrained_model_name_or_path: black-forest-labs/FLUX.1-Kontext-dev
instance_data_dir: after
reference_data_dir: before
instance_prompt: make it a pencil sketch
output_dir: runs/flux-kontext-lora

use_aspect_ratio_buckets: true

rank: 16
max_train_steps: 1000
validation_prompt: make it a pencil sketch
