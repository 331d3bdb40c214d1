# The top level holds what the runs share: any setting of `dreamfleet train --help`. See docs/batch.md.
pretrained_model_name_or_path: black-forest-labs/FLUX.1-dev
rank: 16
runs:
  - instance_data_dir: s3://my-bucket/photos/dog
    instance_prompt: a photo of sks dog
    output_dir: s3://my-bucket/runs/dog-{learning_rate}
  - instance_data_dir: s3://my-bucket/photos/teapot
    instance_prompt: a photo of sks teapot
    output_dir: s3://my-bucket/runs/teapot-{learning_rate}
sweep:
  learning_rate: [1.0e-4, 4.0e-4]
