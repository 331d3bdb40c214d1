"""Folders and buckets behind one interface, and each node's scratch space."""

from .locations import is_remote, open_store
from .mirror import local_copy
from .retry import open_with_retries
from .scratch import work_folders
from .store import Store
