from pydantic import PositiveInt

from . import Group


class ClusterSettings(Group):
    """Cluster"""

    nproc_per_node: PositiveInt | None = None
    """Workers on each node (default: one for each visible GPU, or 1)."""
