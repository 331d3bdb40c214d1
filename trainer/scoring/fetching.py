"""Finding a scoring model. It is optional, so a Hub that is slow or out of reach gets only so long."""

import errno
import threading
from concurrent.futures import Future
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from ..storage import is_remote, local_copy

ANSWER_SECONDS, DOWNLOAD_SECONDS = 10.0, 180.0


def find_model(name: str, files: tuple[str, ...], cache_dir: Path) -> Path:
    """A folder with the model's weights and these files. What is on this node already costs no request."""
    if is_remote(name):
        return local_copy(name, cache_dir)
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    spare = cache_dir / "models" / "hub"  # for a read-only home
    for cache in (None, spare):
        try:
            return _download(name, files, cache, threading.Event(), local_files_only=True)
        except OSError:
            continue

    answered = threading.Event()
    result: Future[Path] = Future()

    def download() -> None:
        try:
            try:
                result.set_result(_download(name, files, None, answered))
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EROFS):
                    raise
                result.set_result(_download(name, files, spare, answered))
        except Exception as error:
            result.set_exception(error)
        answered.set()

    # The Hub's client retries for minutes and cannot be cancelled. A daemon can be left behind.
    threading.Thread(target=download, name="scoring-model", daemon=True).start()
    if not answered.wait(ANSWER_SECONDS):
        raise TimeoutError(f"the Hub did not answer within {ANSWER_SECONDS:.0f} s")
    try:
        return result.result(DOWNLOAD_SECONDS)
    except LocalEntryNotFoundError:
        raise OSError("it is not on this node, and the Hub cannot be reached or will not serve it") from None
    except TimeoutError:
        raise TimeoutError(f"its download took more than {DOWNLOAD_SECONDS:.0f} s") from None


def _download(
    name: str, files: tuple[str, ...], cache: Path | None, answered: threading.Event, *, local_files_only: bool = False
) -> Path:
    def fetch(file: str) -> Path:
        return Path(hf_hub_download(name, file, cache_dir=cache, local_files_only=local_files_only)).parent

    for file in files:
        fetch(file)
        answered.set()
    try:
        return fetch("model.safetensors")
    except EntryNotFoundError:
        return fetch("pytorch_model.bin")  # all that OpenAI's CLIP has; transformers reads only tensors from it
