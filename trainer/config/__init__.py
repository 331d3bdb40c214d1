"""Settings: one flat set of names for flags, YAML keys and variables."""

from .flags import Parser
from .settings import Settings
