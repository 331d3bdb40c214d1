"""A prompt as a part of a file's name."""

import re


def slug(prompt: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", prompt.lower()))[:60].rstrip("-") or "picture"
