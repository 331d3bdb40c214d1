"""The process that talks to W&B: JSON messages in on stdin, lines of "<kind> <text>" out on stdout."""

import json
import os
import signal
import ssl
import sys
import threading
import time
import traceback
import urllib.error
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal

import psutil

EXIT_CODES = {"finished": 0, "stopped": 75, "failed": 1}
SERVICE_RESTARTS = 4

Message = dict[str, Any]
Limits = dict[str, float]


def main(limits: Limits) -> None:
    # Schedulers signal every process of a job. This one ends when the worker says so, or has gone.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    messages: SimpleQueue[Message] = SimpleQueue()
    ended = threading.Event()
    threading.Thread(target=receive, args=(messages, ended, limits), daemon=True).start()

    # W&B's service, wandb-core, quits at SIGTERM even if that is ignored or blocked, and drops what it has not sent.
    sender = Sender(messages, ended, limits)
    for restart in range(SERVICE_RESTARTS + 1):
        try:
            sender.send_all(restart)
            break
        except (Exception, SystemExit):  # `wandb.teardown` exits with a dead service's code
            if restart == SERVICE_RESTARTS:
                raise
            traceback.print_exc()
            drop_service()
    say("done")


class Sender:
    """Keeps every message, so that a new service can be given those that the last one lost."""

    def __init__(self, messages: SimpleQueue[Message], ended: threading.Event, limits: Limits) -> None:
        self._messages, self._ended, self._limits = messages, ended, limits
        self._start = messages.get()
        self._taken: list[Message] = []
        self._offline = False
        self._earlier_rows: int | None = None
        """How many the server had from the job's earlier attempts."""

    def send_all(self, restart: int) -> None:
        # W&B names a run's folder by the second, and refuses one that exists.
        folder = Path(self._start["folder"], f"restart-{restart}" if restart else "")
        folder.mkdir(exist_ok=True)
        run = start(self._start | {"folder": str(folder)}, self._ended, self._limits, offline=self._offline)
        services = psutil.Process().children()
        self._offline = run.offline
        rows = rows_on_server(run)
        if self._earlier_rows is None:
            self._earlier_rows = rows
        arrived = rows - self._earlier_rows

        for message in chain(self._taken.copy(), iter(self._take, None)):
            require_alive(services)
            if message["kind"] == "end":
                finish(run, message["state"])
                require_alive(services)
                return
            if message["kind"] == "log" and arrived > 0:
                arrived -= 1
                continue
            try:
                record(run, message)
            except ConnectionError:
                raise
            except Exception as error:
                require_alive(services)
                say("warning", f"W&B did not take a {message['kind']}: {error}")

    def _take(self) -> Message:
        self._taken.append(self._messages.get())
        return self._taken[-1]


def rows_on_server(run: Any) -> int:
    if not run.resumed:
        return 0
    run.log({}, commit=False)  # adds no row; until something is logged, `step` is 0 even in a resumed run
    return int(run.step)


def require_alive(services: list[psutil.Process]) -> None:
    if any(service.status() == psutil.STATUS_ZOMBIE for service in services):
        raise ChildProcessError("wandb-core has ended")


def drop_service() -> None:
    import wandb

    for service in psutil.Process().children():
        service.kill()
        service.wait()
    with suppress(Exception, SystemExit):
        wandb.teardown()
    os.environ.pop("WANDB_SERVICE", None)


def receive(messages: SimpleQueue[Message], ended: threading.Event, limits: Limits) -> None:
    for line in sys.stdin:
        if line.endswith("\n"):
            messages.put(json.loads(line))
    messages.put({"kind": "end", "state": "failed"})  # counts only if the worker died before it sent its own
    ended.set()
    time.sleep(limits["last_resort"])
    os.killpg(os.getpid(), signal.SIGKILL)  # as the worker would have, were it alive


def start(message: Message, ended: threading.Event, limits: Limits, *, offline: bool) -> Any:
    """Join the job's run. During an outage, messages wait; if it outlasts the attempt, they go to an offline run."""
    for variable in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR"):  # the home folder may be read-only
        os.environ.setdefault(variable, message["folder"])
    import wandb

    chosen = wandb.setup().settings
    if chosen.mode == "disabled":
        return init(message, chosen, limits)
    if not offline and chosen.mode not in ("offline", "dryrun") and comes_up(chosen.base_url, ended, limits):
        try:
            run = init(message, chosen, limits)
            say("info", f"W&B run: {run.url}")
            return run
        except wandb.Error as error:
            require_alive(psutil.Process().children())
            say("warning", f"W&B did not start the run, so it is recorded offline: {error}")
            wandb.teardown()  # or else the run's id counts as in use
    run = init(message, chosen, limits, mode="offline")
    keep(run)
    return run


def comes_up(server: str, ended: threading.Event, limits: Limits) -> bool:
    if answers(server, limits["answer"]):
        return True
    say("warning", "W&B cannot be reached. Training goes on, and its figures are sent once W&B is back.")
    while not ended.wait(limits["retry"]):
        if answers(server, limits["answer"]):
            return True
    return False


def answers(server: str, seconds: float) -> bool:
    try:
        urllib.request.urlopen(f"{server}/healthz", timeout=seconds).close()
    except urllib.error.HTTPError as error:
        return error.code < 500
    except (OSError, HTTPException) as error:
        return isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError)  # the client has its own trust
    return True


def init(message: Message, chosen: Any, limits: Limits, mode: Literal["offline"] | None = None) -> Any:
    import wandb

    settings = wandb.Settings(
        init_timeout=limits["init"],
        finish_timeout=limits["finish"],
        finish_timeout_raises=True,
        silent=True,
        # None of the command line, console, code, git remote or machine's details: any of them can hold a secret.
        console="off",
        save_code=False,
        disable_git=True,
        x_disable_meta=True,
        x_save_requirements=False,
        x_stats_pid=os.getppid(),  # GPU use and memory are the worker's
    )
    run = wandb.init(
        id=chosen.run_id or message["id"],
        name=chosen.run_name or message["name"],
        project=chosen.project or "dreamfleet",
        config=message["config"],
        dir=message["folder"],
        mode=mode,
        resume="allow",
        allow_val_change=True,
        settings=settings,
    )
    # W&B drops a row whose own step goes back, as ours does after a restart. So ours is a column, and the x axis.
    run.define_metric("*", step_metric="step")
    return run


def record(run: Any, message: Message) -> None:
    import wandb

    if message["kind"] == "log":
        pictures = [wandb.Image(file, caption=prompt) for prompt, file in message.get("pictures", ())]
        run.log(message["values"] | ({"previews": pictures} if pictures else {}))
    else:
        run.summary.update(message["values"])


def finish(run: Any, state: str) -> None:
    if state == "stopped":
        run.mark_preempting()
    try:
        run.finish(EXIT_CODES[state])
    except TimeoutError:
        if not run.offline:
            say("warning", "W&B did not take the end of the run in time.")
            keep(run)


def keep(run: Any) -> None:
    say("unsent", run.settings.sync_dir)


def say(kind: str, text: str = "") -> None:
    with suppress(OSError):  # the worker may have gone
        os.write(1, f"{kind} {' '.join(text.splitlines())}\n".encode())


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
