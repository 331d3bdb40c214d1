"""Variables in paths, which no shell expands in a config file or in a container's arguments."""

import os
import re

from ..base.errors import BadInput

# Without braces, only at the start of a folder's name: elsewhere a dollar is more likely part of the name.
_VARIABLE = re.compile(r"\$\{(?P<braced>[^}]*)\}|(?<![^/])\$(?P<bare>[A-Za-z_]\w*)")
_CREDENTIAL = re.compile(r"TOKEN|SECRET|PASSW|(^|_)KEY(_|$)", re.IGNORECASE)


def expand_variables(path: str, origin: str) -> str:
    def value(match: re.Match[str]) -> str:
        if match["bare"] and os.access(path, os.F_OK):
            return match[0]
        name = match["bare"] or match["braced"]
        if not name.isidentifier():
            raise BadInput(f"{origin} has {match[0]}, and only a plain ${{NAME}} can be expanded.")
        if _CREDENTIAL.search(name):
            raise BadInput(f"{origin} has {match[0]}, which is named like a credential. Paths are logged and stored.")
        if not os.environ.get(name):
            raise BadInput(f"{origin} has {match[0]}, and that variable is not set. Export it, or write the path out.")
        return os.environ[name]

    return _VARIABLE.sub(value, path)
