"""Models on the Hugging Face Hub, kept in its standard cache, so that what other tools have downloaded is reused."""

import errno
import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from ..base.errors import BadInput, Failure
from ..base.storage.folder import replace_file
from ..base.storage.scratch import can_write, human_size, require_space
from .sources import Source, keep_head, names_in

log = logging.getLogger(__name__)

TIMEOUT = 15
LOG_IN = "run `hf auth login` or set HF_TOKEN"
FETCH = "For nodes without internet, copy the model with `dreamfleet fetch` on a machine that has it."


class Hub(Source):
    def __init__(self, label: str, repo: str, file: str | None, revision: str | None, cache_dir: Path) -> None:
        self.label, self.file, self._repo, self._revision = label, file, repo, revision or "main"
        self._folder = "models--" + repo.replace("/", "--")
        # The second is for a read-only home.
        self._caches = [Path(constants.HF_HUB_CACHE), cache_dir / "models" / "hub"]
        self._heads = cache_dir / "models" / "heads" / self._folder
        try:
            with explained(repo):
                info = huggingface_hub.HfApi().model_info(
                    repo, revision=self._revision, timeout=TIMEOUT, files_metadata=True
                )
            self._commit = str(info.sha)
            self._sizes = {sibling.rfilename: sibling.size or 0 for sibling in info.siblings or ()}
        except Failure as failure:
            self._use_cache(failure)
        if file and file not in self._sizes:
            raise self.unreachable or BadInput(f"{repo} has no file {file}.")

    @classmethod
    def from_url(cls, url: str, cache_dir: Path, revision: str | None) -> Self | None:
        """The address of a model's page or of a file's, as a browser shows it."""
        page = r"/([^/?]+/[^/?]+)(?:/(?:tree|blob|resolve)/([^/?]+)(?:/([^?]+))?)?/?(?:\?.*)?"
        if match := re.fullmatch(re.escape(constants.ENDPOINT) + page, url):
            file, branch = (unquote(part) if part else None for part in (match[3], match[2]))
            return cls(url, match[1], file, revision or branch, cache_dir)
        return None

    def files_in(self, folder: str = "") -> list[str]:
        return names_in(self._sizes, folder)

    def fetch(self, paths: Iterable[str]) -> Path:
        paths = list(paths)
        if snapshot := self._snapshot_with(paths):
            return snapshot
        if self.unreachable:
            raise self.unreachable
        cache = next(filter(can_write, self._caches), self._caches[-1])
        missing = [path for path in paths if not (self._snapshot(cache) / path).exists()]
        if (size := sum(self._sizes[path] for path in missing)) > 10**7:
            require_space(cache, size, self._repo, "HF_HOME")
            log.info("Downloading %s of %s to %s", human_size(size), self._repo, cache)
        with explained(self._repo):
            patterns = [glob.escape(path) for path in paths]
            # By commit, since the branch may have moved on from the files that were listed.
            huggingface_hub.snapshot_download(
                self._repo, revision=self._commit, cache_dir=cache, allow_patterns=patterns
            )
        if self._revision != self._commit:
            with suppress(Failure):  # in a shared cache it may be another user's
                replace_file(self._ref(cache), self._commit.encode())
        if snapshot := self._snapshot_with(paths):
            return snapshot
        raise Failure(f"The download of {self._repo} was interrupted. Run the same command again to continue it.")

    def fetch_head(self, path: str) -> Path:
        def read_start(size: int) -> bytes:
            url = huggingface_hub.hf_hub_url(self._repo, path, revision=self._commit)
            headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
            with explained(self._repo):
                response = get_session().get(url, headers=headers, timeout=TIMEOUT)
                hf_raise_for_status(response)
                return bytes(response.content)

        if snapshot := self._snapshot_with([path]):
            return snapshot / path
        return keep_head(self._heads / self._commit / path, f"{self._repo}/{path}", read_start)

    def _ref(self, cache: Path) -> Path:
        """The file that names the revision's commit, for when the Hub cannot be asked."""
        return cache / self._folder / "refs" / self._revision

    def _snapshot(self, cache: Path) -> Path:
        return cache / self._folder / "snapshots" / self._commit

    def _snapshot_with(self, paths: list[str]) -> Path | None:
        snapshots = map(self._snapshot, self._caches)
        return next((root for root in snapshots if all(_exists(root / path) for path in paths)), None)

    def _use_cache(self, failure: Failure) -> None:
        """Without the Hub, the repository is whatever was downloaded of it before."""
        refs = map(self._ref, self._caches)
        self._commit = next((ref.read_text().strip() for ref in refs if _exists(ref)), self._revision)
        roots = [*map(self._snapshot, self._caches), self._heads / self._commit]
        files = [file.relative_to(root) for root in roots if _exists(root) for file in root.rglob("*")]
        self._sizes = {file.as_posix(): 0 for file in files}
        if not self._sizes:
            raise failure
        self.unreachable = failure
        log.debug("The Hub does not serve %s now, so the copy on this machine is used", self._repo)


@contextmanager
def explained(repo: str, advice: str = FETCH) -> Iterator[None]:
    """Turn the Hub's refusals into their cause and fix."""
    try:
        yield
    except errors.GatedRepoError:
        page = f"{constants.ENDPOINT}/{repo}"
        raise BadInput(f"{repo} is gated. Accept its licence at {page}, then {LOG_IN}.") from None
    except errors.RevisionNotFoundError:
        raise BadInput(f"{repo} has no such branch, tag or commit. Check --revision.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise BadInput(
            f"{repo} is neither on this machine nor on the Hub. Check the name; if it is private, {LOG_IN}."
        ) from None
    except errors.OfflineModeIsEnabled:
        raise BadInput(f"{repo} is not (or not wholly) on this machine, and HF_HUB_OFFLINE is set. {advice}") from None
    except Exception as error:  # which HTTP library raises depends on the version of huggingface_hub
        responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
        status = next((response.status_code for response in responses if response is not None), None)
        if status in (401, 403):
            raise BadInput(f"The Hub denies this token access to {repo}. With one that has it, {LOG_IN}.") from None
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Failure(f"There is no room for {repo}. Free some, or set HF_HOME to another disk.") from None
        # The error's text is left out, since it may quote a signed URL.
        reason = f"status {status}" if status else type(error).__name__
        raise Failure(
            f"Asking {constants.ENDPOINT} for {repo} failed ({reason}). Try again. {advice}".strip()
        ) from None


def _exists(path: Path) -> bool:
    return os.access(path, os.F_OK)  # `Path.exists` raises within a home that is another user's
