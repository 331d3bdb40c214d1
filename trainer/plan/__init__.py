"""From settings to a job: defaults, checks, and the fastest layout that fits. Reads headers, never weights."""
