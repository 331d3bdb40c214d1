"""Commands and configs that were written for diffusers' scripts, `accelerate launch` and DeepSpeed."""
