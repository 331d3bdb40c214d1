# Two subjects in one Stable Diffusion 1.5, each with its own prompt and class.
# Rate, steps and class images: "Training with prior-preservation loss", in examples/dreambooth/README.md of
# github.com/huggingface/diffusers. Its 800 steps are for one subject, so they are doubled here.
pretrained_model_name_or_path: stable-diffusion-v1-5/stable-diffusion-v1-5
output_dir: runs/two-subjects

with_prior_preservation: true
num_class_images: 200
subjects:
  - instance_data_dir: photos/dog
    instance_prompt: a photo of sks dog
    class_prompt: a photo of a dog
    class_data_dir: class-images/sd/dog
  - instance_data_dir: photos/teapot
    instance_prompt: a photo of zwx teapot
    class_prompt: a photo of a teapot
    class_data_dir: class-images/sd/teapot

learning_rate: 5e-6
max_train_steps: 1600
validation_prompt:
  - a photo of sks dog on a beach
  - a photo of zwx teapot on a beach
