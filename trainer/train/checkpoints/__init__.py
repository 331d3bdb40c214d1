"""Saving and restoring the training state, on any number of ranks. The format is described in docs/format.md."""

from .checkpoints import Checkpoints, Position
from .reader import Checkpoint, open_checkpoint
