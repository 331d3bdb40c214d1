"""Scores for generated pictures, after the DreamBooth paper's. They run on the CPU, and leave the GPU to training."""
