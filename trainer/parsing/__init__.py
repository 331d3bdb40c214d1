"""From flags, variables, YAML, and the commands and configs of other tools, to `Settings`."""

from .sources import load_settings, parse
