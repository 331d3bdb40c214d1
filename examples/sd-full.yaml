# Stable Diffusion 1.5: every weight of the UNet and the text encoder, with prior preservation.
# Rate, steps and class images: "Fine-tune text encoder with the UNet", in examples/dreambooth/README.md of
# github.com/huggingface/diffusers, which uses them for version 1.4.
pretrained_model_name_or_path: stable-diffusion-v1-5/stable-diffusion-v1-5
instance_data_dir: photos
instance_prompt: a photo of sks dog
output_dir: runs/sd-full

train_text_encoder: true
with_prior_preservation: true
class_prompt: a photo of a dog
class_data_dir: class-images/sd/dog
num_class_images: 200

learning_rate: 2e-6
max_train_steps: 800
validation_prompt: a photo of sks dog on a beach
