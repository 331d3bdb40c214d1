"""What becomes of each flag of diffusers' and kohya's scripts and of `accelerate launch`."""
