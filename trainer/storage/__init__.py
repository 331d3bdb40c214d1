"""Folders and buckets, and what a run keeps in them: checkpoints' manifests, its state and its lease."""

from .claim import Claim, claim
from .locations import is_remote, open_store
from .mirror import local_copy
from .output import Output
from .retry import open_with_retries
from .scratch import work_folders
from .store import Store

__all__ = [
    "Claim",
    "Output",
    "Store",
    "claim",
    "is_remote",
    "local_copy",
    "open_store",
    "open_with_retries",
    "work_folders",
]
