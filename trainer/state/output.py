"""A worker's view of the output: a folder to write in, whose files may then have to travel to a bucket."""

import threading
from functools import partial
from pathlib import Path

from ..base.errors import Failure
from ..base.storage.folder import disk_errors
from ..base.storage.locations import is_remote, open_store
from ..base.storage.retry import RetryPolicy, open_with_retries
from ..job import Job

CARD = "README.md"
PAGE = "report.html"
METRICS = "metrics.jsonl"
ATTEMPTS = "attempts.jsonl"
PREVIEWS = "samples/previews.jsonl"
PIPELINE_INDEX = "model_index.json"
EXPORT_MARKERS = (PIPELINE_INDEX, "pytorch_lora_weights.safetensors")
"""An export is complete once one of these exists."""


def output_folder(job: Job) -> Path:
    """The output itself, or where this node stages files for it."""
    location = job.settings.output_dir
    return job.work_dir / "output" if is_remote(location) else Path(location).expanduser().resolve()


class Output:
    def __init__(self, job: Job) -> None:
        self.store = open_store(job.settings.output_dir)
        self.retrying_store = open_with_retries(job.settings.output_dir, job.settings.upload_timeout, reached=True)
        """The same place, for work that the job waits for and cannot do without."""
        self.stored_steps: frozenset[int] | None = None
        """Of the checkpoints that are complete in the output. The leader knows them, from the restore on."""
        self.saving_step: int | None = None
        """Of the checkpoint that is on its way there."""
        self.is_remote = is_remote(job.settings.output_dir)
        self.folder = output_folder(job)
        with disk_errors(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        self._policy = RetryPolicy(job.settings.upload_timeout)
        self._changed = threading.Condition()
        self._queue: list[tuple[str, ...]] = []
        self._sending: tuple[str, ...] | None = None
        self._sent: set[str] = set()
        self._error: Exception | None = None
        self._log_lock = threading.Lock()
        self._log_versions: dict[str, tuple[int, int]] = {}

    def publish(self, *relative: str | Path) -> None:
        """Send files of `folder` to the bucket, in order and in the background."""
        keys = tuple(map(str, relative))
        if not self.is_remote or not keys:
            return
        with self._changed:
            # An outage must not pile up copies of the metrics.
            self._queue = [*(queued for queued in self._queue if queued != keys), keys]
            if self._sending is None and self._error is None:
                self._sending = self._queue.pop(0)
                threading.Thread(target=self._drain, name="publish", daemon=True).start()

    def send(self, key: str) -> None:
        """Upload a file of `folder` now. Reports and checkpoints both send the logs, which go once for each change."""
        file = self.folder / key
        if key not in (METRICS, PREVIEWS):
            self.store.upload(key, file)
            return
        with self._log_lock:
            stat = file.stat()
            if self._log_versions.get(key) != (version := (stat.st_size, stat.st_mtime_ns)):
                self.store.upload(key, file)
                self._log_versions[key] = version

    def retrieve(self, relative: str | Path, *, wait: bool = True) -> Path | None:
        """Bring a file of an earlier attempt into `folder`. Without `wait`, an outage is an error at once."""
        file = self.folder / relative
        if self.is_remote:
            try:
                (self.retrying_store if wait else self.store).download(str(relative), file)
            except FileNotFoundError:
                file.unlink(missing_ok=True)
        return file if file.is_file() else None

    def close(self) -> None:
        """Wait until all that was published is stored."""
        self._policy.start_timeout()
        with self._changed:
            self._changed.wait_for(lambda: self._sending is None)
        if self._error:
            raise Failure(
                f"The upload did not finish. {self._error} The files are intact in {self.folder}; "
                "run the same command again to store them."
            ) from self._error
        for key in self._sent:
            if key.endswith(".safetensors"):
                (self.folder / key).unlink(missing_ok=True)

    def _drain(self) -> None:
        while keys := self._sending:
            try:
                if keys[-1] == PIPELINE_INDEX:
                    self._policy.retry(partial(self._withdraw_pipeline, keys))
                for key in keys:
                    self._policy.retry(partial(self.send, key))
                    self._sent.add(key)
            except Exception as error:
                self._error = error
            with self._changed:
                self._sending = self._queue.pop(0) if self._queue and not self._error else None
                self._changed.notify_all()
                if self._sending is None:
                    return

    def _withdraw_pipeline(self, keys: tuple[str, ...]) -> None:
        """A bucket cannot swap a folder. So an earlier export stops counting before any of its files is replaced."""
        self.store.delete([PIPELINE_INDEX])
        for component in {key.partition("/")[0] for key in keys if "/" in key}:
            earlier = self.store.list(f"{component}/").keys() - set(keys)
            self.store.delete(key for key in earlier if key.endswith((".safetensors", ".safetensors.index.json")))
