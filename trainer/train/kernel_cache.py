"""Compiled kernels, kept in --kernel_cache for nodes that start with an empty disk. No fault here fails a run.

An entry is `RECIPE/CHECKSUM.kernels`, and never changes. The recipe says which entries to fetch. Within them, torch
finds each graph under a key of its own.
"""

import hashlib
import json
import logging
import platform
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ..base.storage import open_store
from ..base.threads import in_background
from ..engine.world import World
from ..job import Job
from ..plan.reuse import OUTSIDE_THE_ENGINE

log = logging.getLogger(__name__)

FIRST_STEPS = 10
"""By then most shapes are compiled, and a job that is preempted early has left its kernels to its successor."""
TIMEOUT = 20
"""Seconds that a run waits for a transfer. Compiling would not take much longer."""
SUFFIX = ".kernels"
LIBRARIES = ("torch", "diffusers", "peft")

_graphs_in: dict[str, set[str]] = {}
"""By URL, the entries that this process has read or written. A batch's worker reads each once."""


class KernelCache:
    def __init__(self, job: Job, world: World) -> None:
        self._location, self._steps = job.settings.kernel_cache, 0
        self._stores = bool(self._location) and world.is_leader
        self._early: Future[None] | None = None
        if self._location:
            self._store, self._folder = open_store(self._location), f"{recipe(job, world.device)}/"

    def load(self) -> None:
        """Each rank for itself, so that none waits for another."""
        if not self._location:
            return
        with self._optional("read"):
            for key, content in in_background(self._fetch).result(TIMEOUT).items():
                self._install(key, content)

    def count_step(self) -> None:
        """After the first few, rank 0 stores what it has, beside the steps that follow."""
        self._steps += 1
        if self._stores and self._steps == FIRST_STEPS:
            self._early = in_background(self._store_early)

    def finish(self) -> None:
        """After the last step, rank 0 stores again only if it has compiled more."""
        if self._stores:
            with self._optional("write to"):
                in_background(self._store_the_rest).result(TIMEOUT)

    def _store_early(self) -> None:
        with self._optional("write to"):
            self._save()

    def _store_the_rest(self) -> None:
        if self._early:
            self._early.result()
        self._save()

    def _entries(self) -> list[str]:
        return [key for key in self._store.list(self._folder) if key.endswith(SUFFIX)]

    def _fetch(self) -> dict[str, bytes]:
        return {key: self._store.read(key) for key in self._entries() if self._store.url(key) not in _graphs_in}

    def _install(self, key: str, content: bytes) -> None:
        url = self._store.url(key)
        found = torch.compiler.load_cache_artifacts(content) if key == self._key(content) else None
        _graphs_in[url] = _graphs(found) if found else set()
        if found:
            log.info("Loaded compiled kernels from %s. They are code: only people you trust should write there.", url)
        else:
            log.warning("%s is damaged, so its kernels are compiled anew. You can delete it.", url)

    def _save(self) -> None:
        if not (saved := torch.compiler.save_cache_artifacts()):
            return
        content, graphs = saved[0], _graphs(saved[1])
        stored = [_graphs_in.get(self._store.url(key)) for key in self._entries()]
        # One that we have not read is from a like job beside ours. An array of jobs should not add one each.
        if None in stored or not graphs.difference(*filter(None, stored)):
            return
        key = self._key(content)
        self._store.write(key, content)
        _graphs_in[self._store.url(key)] = graphs
        log.info("Stored the compiled kernels in %s", self._store.url(key))

    def _key(self, content: bytes) -> str:
        return self._folder + hashlib.sha256(content).hexdigest() + SUFFIX

    @contextmanager
    def _optional(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = str(error) or f"No answer within {TIMEOUT} s."
            log.warning("Could not %s --kernel_cache %s, so the run goes on without. %s", verb, self._location, cause)


def recipe(job: Job, device: torch.device) -> str:
    """The code, the hardware and the job's arithmetic. Weights and photos are only inputs, so subjects share it."""
    settings = job.settings.model_dump(mode="json", exclude=OUTSIDE_THE_ENGINE - {"resolution"})
    facts = [
        {name: value for name, value in settings.items() if not name.endswith("_name_or_path")},
        job.layout.model_dump(mode="json"),
        job.model.description_digest(job.model.denoiser),
        torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability(),
        [platform.machine(), platform.python_version(), torch.version.cuda, *map(version, LIBRARIES)],
    ]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _graphs(info: Any) -> set[str]:
    return {*info.artifacts["inductor"], *info.artifacts["aot_autograd"]}
