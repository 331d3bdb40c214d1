"""The process that talks to W&B: JSON messages in on stdin, lines of "<kind> <text>" out on stdout."""

import json
import os
import signal
import ssl
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal

EXIT_CODES = {"finished": 0, "stopped": 75, "failed": 1}

Message = dict[str, Any]
Limits = dict[str, float]


def main(limits: Limits) -> None:
    # Schedulers signal every process of a job. This one ends when the worker says so, or has gone.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    messages: SimpleQueue[Message] = SimpleQueue()
    ended = threading.Event()
    threading.Thread(target=receive, args=(messages, ended, limits), daemon=True).start()

    run = start(messages.get(), ended, limits)
    while (message := messages.get())["kind"] != "end":
        try:
            record(run, message)
        except Exception as error:
            say("warning", f"W&B did not take a {message['kind']}: {error}")
    finish(run, message["state"])
    say("done")


def receive(messages: SimpleQueue[Message], ended: threading.Event, limits: Limits) -> None:
    for line in sys.stdin:
        if line.endswith("\n"):
            messages.put(json.loads(line))
    messages.put({"kind": "end", "state": "failed"})  # counts only if the worker died before it sent its own
    ended.set()
    time.sleep(limits["last_resort"])
    os.killpg(os.getpid(), signal.SIGKILL)  # as the worker would have, were it alive


def start(message: Message, ended: threading.Event, limits: Limits) -> Any:
    """Join the job's run. During an outage, messages wait; if it outlasts the attempt, they go to an offline run."""
    for variable in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR"):  # the home folder may be read-only
        os.environ.setdefault(variable, message["folder"])
    import wandb

    chosen = wandb.setup().settings
    if chosen.mode == "disabled":
        return init(message, chosen, limits)
    if chosen.mode not in ("offline", "dryrun") and comes_up(chosen.base_url, ended, limits):
        try:
            run = init(message, chosen, limits)
            say("info", f"W&B run: {run.url}")
            return run
        except wandb.Error as error:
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
    folder = Path(run.settings.sync_dir)
    say("unsent", str(folder))
    say("info", f"The W&B run is kept in the output. To upload it from there: wandb sync wandb/{folder.name}")


def say(kind: str, text: str = "") -> None:
    with suppress(OSError):  # the worker may have gone
        os.write(1, f"{kind} {' '.join(text.splitlines())}\n".encode())


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
