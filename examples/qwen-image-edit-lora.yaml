# Teach Qwen-Image-Edit an edit. `before` and `after` hold pictures of the same names.
pretrained_model_name_or_path: Qwen/Qwen-Image-Edit-2511
instance_data_dir: after
reference_data_dir: before
instance_prompt: make it a pencil sketch
output_dir: runs/qwen-image-edit-lora

use_aspect_ratio_buckets: true

rank: 16
max_train_steps: 1000
validation_prompt: make it a pencil sketch
