# Any setting of `dreamfleet train --help`. This is a full fine-tune of FLUX.1 dev.
pretrained_model_name_or_path: black-forest-labs/FLUX.1-dev
instance_data_dir: s3://my-bucket/photos/dog
instance_prompt: a photo of sks dog
output_dir: s3://my-bucket/runs/dog
zero_stage: 3
