"""Names as people type them."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches


def canonical(name: str) -> str:
    return name.strip().replace("-", "_")


def suggest(name: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """A sentence that offers the nearest known name, to append to an error. Empty if none is near."""
    typed, names = canonical(name).lower()[:100], sorted(known)
    containing = sorted((candidate for candidate in names if len(typed) > 3 and typed in candidate), key=len)
    nearest = get_close_matches(typed, names, n=1, cutoff=0.8) or containing or get_close_matches(typed, names, n=1)
    return f" Did you mean {spell(nearest[0])}?" if nearest else ""
