# Stable Diffusion 1.5 in full within 7 GiB, for which it chooses 8-bit AdamW and recomputes most blocks.
# Rate, steps and class images: "Training on a 8 GB GPU", in examples/dreambooth/README.md of
# github.com/huggingface/diffusers, which uses them for version 1.4.
pretrained_model_name_or_path: stable-diffusion-v1-5/stable-diffusion-v1-5
instance_data_dir: photos
instance_prompt: a photo of sks dog
output_dir: runs/sd-8gb

with_prior_preservation: true
class_prompt: a photo of a dog
class_data_dir: class-images/sd/dog
num_class_images: 200

gpu_memory: 7

learning_rate: 5e-6
max_train_steps: 800
