"""From settings to a job: defaults, checks, and the fastest layout that fits. Reads headers, never weights."""

from .prepare import prepare

__all__ = ["prepare"]
