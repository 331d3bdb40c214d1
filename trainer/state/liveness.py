"""Whether a lease looks held, at one glance and so by the clock. Taking one over rests on more: see `lease`."""

import time

from .record import Holder

CLOCK_SKEW = 30.0


def is_alive(holder: Holder) -> bool:
    return not holder.is_known_dead() and time.time() < holder.renewed_at + holder.seconds + CLOCK_SKEW
