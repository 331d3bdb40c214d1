"""Settings: one flat set of names for flags, YAML keys and variables."""

from .settings import Settings

__all__ = ["Settings"]
