from pydantic import PositiveInt

from . import Group


class OutputSettings(Group):
    """Output and checkpoints"""

    output_dir: str
    """The folder or s3:// URL for checkpoints, previews and the result."""
    work_dir: str | None = None
    """Scratch space on each node, for caches and for staging uploads."""
    checkpointing_steps: PositiveInt = 500
    """Save a checkpoint every so many steps."""
    resume_from_checkpoint: str = "latest"
    """The checkpoint to continue from."""
