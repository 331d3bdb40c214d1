"""Weights on their way in and out: reading the base model piecewise, and writing what stock diffusers loads."""

from .writing import write

__all__ = ["write"]
