"""From the environment to a placement, and from a placement to running workers."""
