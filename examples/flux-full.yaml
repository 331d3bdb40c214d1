# Every weight of FLUX.1 dev, sharded over the GPUs. `dreamfleet plan` says whether it fits on yours.
# Optimizer and rate: config/examples/train_full_fine_tune_flex.yaml of github.com/ostris/ai-toolkit, which is for
# Flex.1, a model of the same architecture. It takes 2,000 steps of one photo: on four GPUs, these 500 see as many.
pretrained_model_name_or_path: black-forest-labs/FLUX.1-dev
instance_data_dir: photos
instance_prompt: a photo of sks dog
output_dir: runs/flux-full

zero_stage: 3
optimizer: adafactor
learning_rate: 3e-5
max_train_steps: 500
validation_prompt: a photo of sks dog on a beach
