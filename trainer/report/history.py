"""The record of a run over all its attempts. It lives in the output, and so outlasts every node's disk."""

import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from io import BytesIO
from itertools import chain
from pathlib import Path

from PIL import Image

from ..base.storage.folder import disk_errors, replace_file
from ..job import Job
from ..state.output import ATTEMPTS, METRICS, PREVIEWS, Output
from .journal import Journal
from .verdict import Preview, Verdict, judge

THUMBNAIL_SIDE = 320


class History:
    def __init__(self, job: Job, output: Output, start_step: int, device: str) -> None:
        self.job, self.output = job, output
        for name in (METRICS, ATTEMPTS, PREVIEWS):
            output.retrieve(name)
        self.metrics = Journal(output.folder / METRICS, last_step=start_step)
        self.attempts = Journal(output.folder / ATTEMPTS)
        # A run that starts afresh may have other photos or prompts than the attempt before, so it previews again.
        self._previews = Journal(output.folder / PREVIEWS, last_step=start_step or -1)
        self.previews = [Preview.model_validate(row) for row in self._previews.rows]
        self._verdict = judge(self.previews)
        self.step = start_step
        self.state = "running"
        self.held_out: str | None = None
        """What this attempt's previews are marked with: see `Preview`."""

        # Random, so that a new job in the place of a deleted one does not continue its W&B run.
        self.run_id: str = self.attempts.rows[0]["run_id"] if self.attempts.rows else secrets.token_hex(8)
        started = datetime.now(UTC).isoformat(timespec="seconds")
        shape = {"nodes": job.nodes, "ranks": job.world_size, "device": device}
        self.attempts.append({"step": start_step, "started": started, **shape, "run_id": self.run_id})
        output.publish(ATTEMPTS)

    @property
    def verdict(self) -> Verdict:
        return replace(self._verdict, stored=self.output.stored_steps)

    def best_once_saved(self, step: int) -> int | None:
        """What will be recommended if `step` is saved, and the save that is under way ends well."""
        saving = self.output.saving_step  # read first: it is stored before it stops being this
        stored = self.output.stored_steps
        return replace(self._verdict, stored=None if stored is None else {*stored, saving or step, step}).recommended

    def add_step(self, step: int, row: Mapping[str, float]) -> None:
        self.step = step
        self.metrics.append({"step": step, **row})

    def add_preview(self, step: int, pictures: Mapping[str, Sequence[Image.Image]], scores: dict[str, float]) -> None:
        files: dict[str, list[str]] = {}
        for row, (prompt, images) in enumerate(pictures.items()):
            files[prompt] = [f"samples/step-{step:06}/{row}-{column}.png" for column in range(len(images))]
        names = [name for row in files.values() for name in row]
        with ThreadPoolExecutor() as encoders:  # the GPU waits meanwhile
            list(encoders.map(self._write_picture, names, chain(*pictures.values())))
        self.output.publish(*(each for name in names for each in (name, _thumbnail_of(name))))
        if "held_out_loss" in scores:
            self.metrics.amend(step, held_out_loss=scores["held_out_loss"])
        self.previews.append(Preview(step=step, pictures=files, scores=scores, held_out=self.held_out))
        self._previews.append(self.previews[-1].model_dump(exclude_none=True))
        self._verdict = judge(self.previews)

    def _write_picture(self, name: str, image: Image.Image) -> None:
        replace_file(self.output.folder / _thumbnail_of(name), thumbnail(image))
        with disk_errors(self.output.folder / name):
            image.save(self.output.folder / name, compress_level=1)

    def find_thumbnail(self, name: str) -> Path | None:
        """Training does not wait out an outage for this: the next sync asks again."""
        path = self.output.folder / _thumbnail_of(name)
        return path if path.exists() else self.output.retrieve(_thumbnail_of(name), wait=False)

    def publish(self) -> None:
        self.output.publish(METRICS, PREVIEWS)

    def close(self) -> None:
        for journal in (self.metrics, self.attempts, self._previews):
            journal.close()


def _thumbnail_of(name: str) -> str:
    folder, _, file = name.rpartition("/")
    return f"{folder}/thumbnails/{file.removesuffix('.png')}.webp"


def thumbnail(image: Image.Image) -> bytes:
    small, encoded = image.copy(), BytesIO()
    small.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    small.save(encoded, "WEBP", quality=80, lossless=max(small.size) <= 128, method=2)
    return encoded.getvalue()
