from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from . import Group


class OutputSettings(Group):
    """Output and checkpoints"""

    output_dir: str
    """The folder or s3:// URL for checkpoints, previews and the result."""
    work_dir: str | None = None
    """Scratch space on each node, for caches and for staging uploads (default: in the system's temporary folder)."""
    checkpointing_steps: PositiveInt = 500
    """Save a checkpoint every so many steps."""
    checkpointing_minutes: NonNegativeFloat = 15
    """Also save when so many minutes have passed since the last checkpoint. 0 turns this off."""
    checkpoints_total_limit: NonNegativeInt = 2
    """How many of the newest checkpoints to keep. 0 keeps all."""
    resume_from_checkpoint: str = "latest"
    """The checkpoint to continue from: latest, a name such as checkpoint-500, or the folder or s3:// URL of one."""
    upload_timeout: PositiveFloat = 600
    """Seconds to keep retrying a failing transfer once the job has to wait for it."""
    kernel_cache: str | None = None
    """A folder or s3:// URL that keeps compiled kernels for later jobs on other nodes. They are code, which those jobs
    run: name only a place where everyone who can write is trusted."""
