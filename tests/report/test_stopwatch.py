import logging
import os
import queue
import re
import threading
import time
from types import SimpleNamespace

from tests.harness import train
from trainer.base import console, stopwatch


def test_every_second_counts_for_one_part(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(monotonic=lambda: clock.now))
    watch = stopwatch.Stopwatch(already=7)
    watch.switch("steps")
    clock.now += 60
    with watch.aside("previews"):
        clock.now += 20
        with watch.aside("saving"):
            clock.now += 0.25
    clock.now += 5
    assert watch.read() == {"start": 7, "steps": 65, "previews": 20, "saving": 0.25}
    assert stopwatch.breakdown(watch.read()) == "1 min 32 s (start 7 s, steps 1 min 05 s, previews 20 s)"


def slow_previews():
    from trainer.train.previews import Previews

    ahead, make = [0], Previews.make
    stopwatch.time = SimpleNamespace(monotonic=lambda: time.monotonic() + ahead[0])
    Previews.make = lambda *arguments: (ahead.append(ahead.pop() + 3600), make(*arguments))
    logging.getLogger().addHandler(logging.FileHandler(os.environ["JOB_LOG"]))


def test_a_job_ends_by_saying_where_its_time_went(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("JOB_LOG", str(tmp_path / "log"))
    previews = {"validation_prompt": ("sks",), "num_validation_images": 1, "dino_model": "none", "clip_model": "none"}
    train(**settings(**previews), before=slow_previews)
    assert re.fullmatch(r"Took 2 h \d\d min \(.*previews 2 h .*\)", (tmp_path / "log").read_text().splitlines()[-1])


def test_silent_work_is_announced_until_it_ends(monkeypatch):
    said = queue.SimpleQueue()
    monkeypatch.setattr(console, "LONGEST_SILENCE", 0.01)
    monkeypatch.setattr(console.log, "info", lambda template, *values: said.put(template % values))
    before = set(threading.enumerate())
    with console.reassuring("Loading"):
        (watcher,) = set(threading.enumerate()) - before
        assert said.get().startswith("Loading (")
    watcher.join()
