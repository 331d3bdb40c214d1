"""Every random choice derives from the run's seed and from what is being chosen, never from what was drawn before."""

import hashlib


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed that is the same on every rank, platform and restart: `derive_seed(seed, "noise", index)`."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
