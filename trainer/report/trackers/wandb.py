"""Weights & Biases, at arm's length: its client runs in a process of its own (wandb_client.py).

That process can hang or die without the run noticing, takes no time from the step, and is given an environment
without the secrets that the client would otherwise be free to record.
"""

import contextlib
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from ...base.errors import BadInput
from ...base.storage.folder import replace_file
from ..usage import output_location, run_name
from ..verdict import Preview

if TYPE_CHECKING:
    from ..history import History

log = logging.getLogger(__name__)

LIMITS = {"answer": 3.0, "retry": 10.0, "init": 20.0, "finish": 10.0, "last_resort": 60.0}
"""Seconds: for the server to answer, between tries, to start the run, to end it, and before the client is killed."""
CLIENT_VARIABLES = re.compile(
    r"WANDB_.*|.*_PROXY|NETRC|SSL_CERT_.*|.*_CA_BUNDLE|PATH|HOME|USER|TMPDIR|XDG_.*|LANG|LC_.*|TZ|PYTHON.*|LD_LIBRARY_PATH",
    re.IGNORECASE,
)


def check_login() -> None:
    """Look for credentials where the client will, without asking any server."""
    import wandb
    from wandb.sdk.lib import wbauth

    try:
        settings = wandb.Settings()
        settings.update_from_system_settings()
        settings.update_from_env_vars(dict(os.environ))
        if settings.mode in ("offline", "dryrun", "disabled") or wbauth.authenticate_session(
            host=settings.base_url, source="dreamfleet", prompt=False, update_session=False
        ):
            return
        problem = "no API key was found"
    except wandb.errors.AuthenticationError as error:
        problem = f"its credentials are unusable ({error})"
    except (wandb.Error, ValueError) as error:
        raise BadInput(f"W&B refuses its settings. Check the WANDB_ variables.\n{error}") from None
    raise BadInput(
        f"W&B was asked for, but {problem}. Set WANDB_API_KEY or run `wandb login`; "
        "or set WANDB_MODE=offline to keep the run in the output and upload it later."
    )


class WandB:
    def __init__(self, history: "History") -> None:
        job, attempt = history.job, history.attempts.rows[-1]
        self._job, self._folder = job, history.output.folder
        self._scratch = job.work_dir.absolute() / "wandb"
        self._scratch.mkdir(parents=True, exist_ok=True)
        self._unsent: Path | None = None
        self._kept_as = ""
        """Its folder in the output. A run that the client has to record again replaces the first copy."""
        self._messages: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        environment = {name: value for name, value in os.environ.items() if CLIENT_VARIABLES.fullmatch(name)}
        with (self._scratch / "client.log").open("w") as errors:
            self._client = subprocess.Popen(
                # -P keeps this folder off the path, where this file would pass for the wandb package.
                [sys.executable, "-P", str(Path(__file__).with_name("wandb_client.py")), json.dumps(LIMITS)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env={"WANDB_ERROR_REPORTING": "false"} | environment,
                text=True,
                start_new_session=True,  # out of reach of Ctrl-C, so that it can record the stop
            )
        self._listener = threading.Thread(target=self._listen, name="wandb-listen", daemon=True)
        self._listener.start()
        threading.Thread(target=self._feed, name="wandb-feed", daemon=True).start()

        cluster = {key: attempt[key] for key in ("nodes", "ranks", "device")} | job.layout.model_dump()
        facts = {"family": job.model.family, "global_batch_size": job.global_batch_size, "cluster": cluster}
        config = job.settings.model_dump(mode="json") | facts
        self._send("start", id=history.run_id, name=run_name(job), folder=str(self._scratch), config=config)
        self._send("summary", values={"restarts": len(history.attempts.rows) - 1})

    def step(self, step: int, row: dict[str, float]) -> None:
        self._send("log", values={"step": step, **row})

    def preview(self, preview: Preview, recommended: int | None) -> None:
        scores = {f"scores/{name}": score for name, score in preview.scores.items()}
        files = [
            (prompt, str(self._folder.absolute() / name)) for prompt, row in preview.pictures.items() for name in row
        ]
        self._send("log", values={"step": preview.step, **scores}, pictures=files)
        if recommended:
            self._send("summary", values={"recommended_step": recommended})

    def export(self, files: list[str]) -> None:
        self._send("summary", values={"export": output_location(self._job), "export_files": files})

    def flush(self) -> list[str]:
        """Copy a run that no server has to the output, less the client's debug logs."""
        if (run := self._unsent) is None:
            return []
        copied = []
        for file in [*run.glob("files/media/**/*.*"), *run.glob("*.wandb")]:
            name = f"{self._kept_as}/{file.relative_to(run).as_posix()}"
            copy = self._folder / name
            with contextlib.suppress(FileNotFoundError):  # the client is still moving it into place
                if not copy.exists() or copy.stat().st_size != file.stat().st_size:
                    replace_file(copy, file.read_bytes())
                    copied.append(name)
        return copied

    def close(self, state: str) -> None:
        self._send("end", state=state)
        self._messages.put(None)
        self._listener.join(LIMITS["last_resort"])
        if self._listener.is_alive():
            log.warning("W&B did not finish within %.0f s, and may lack the last steps.", LIMITS["last_resort"])
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._client.pid, signal.SIGKILL)  # with it, the service that it started
        self._client.wait()

    def _send(self, kind: str, **content: Any) -> None:
        self._messages.put({"kind": kind, **content})

    def _feed(self) -> None:
        assert self._client.stdin
        with contextlib.suppress(OSError), self._client.stdin as pipe:
            while message := self._messages.get():
                print(json.dumps(message), file=pipe, flush=True)

    def _keep(self, run: Path) -> None:
        if not self._kept_as:
            self._kept_as = f"wandb/{run.name}"
            log.info("The W&B run is kept in the output. To upload it from there: wandb sync %s", self._kept_as)
        self._unsent = run

    def _listen(self) -> None:
        assert self._client.stdout
        with self._client.stdout as pipe:
            for line in pipe:
                kind, _, text = line.rstrip("\n").partition(" ")
                if kind == "done":
                    return
                if kind == "unsent":
                    self._keep(Path(text))
                elif kind in ("info", "warning"):
                    log.log(logging.INFO if kind == "info" else logging.WARNING, "%s", text)
        log.warning("The W&B client ended early; training goes on without it. See %s", self._scratch / "client.log")
