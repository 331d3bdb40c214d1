"""Commands and configs that were written for diffusers' and kohya's scripts, `accelerate launch` and DeepSpeed."""
