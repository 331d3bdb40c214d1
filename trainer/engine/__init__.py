"""Sharding, stepping and restoring: the only package that imports deepspeed and accelerate."""
