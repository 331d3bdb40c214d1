"""Base models: finding them, fetching them and telling what they are, from their configs and headers alone."""

from .headers import TensorInfo
from .model import Model
from .opening import open_model
