import logging
import re
import sys
from types import SimpleNamespace

import pytest

from trainer.base import console

log = logging.getLogger("trainer.somewhere")


@pytest.fixture(autouse=True)
def fresh_logging(monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    ours = logging.getLogger("trainer")
    level = ours.level
    yield
    ours.setLevel(level)


def test_a_log_gets_occasional_lines_with_the_rate_and_time_left(capsys, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(console, "time", SimpleNamespace(**vars(console.time) | {"monotonic": lambda: clock.now}))
    console.setup_logging(0)
    with console.progress("Training", 150, done=50) as meter:
        for step in range(100):
            clock.now += 2 if step else 100  # the first step compiles
            meter.advance(loss=0.123456)
    lines = capsys.readouterr().err.split("\n")[:-1]
    assert len(lines) == 8
    assert re.fullmatch(
        r"[\d :-]+ \[rank 0\] Training: 66/150, 2.00 s/step, 2 min 48 s left, loss 0.1235",
        lines[1],
    )
    assert "150/150, 2.00 s/step, took 4 min 58 s" in lines[-1]


def test_a_terminal_gets_a_bar_that_messages_do_not_tear(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    console.setup_logging(0)
    with console.progress("Caching", 2, unit="photo") as meter:
        log.warning("Mind the gap")
        meter.advance(2)
    shown = capsys.readouterr().err
    assert "\rwarning: Mind the gap\n" in shown
    assert "Caching: 100%" in shown


def test_other_ranks_show_only_warnings_once_and_with_their_rank(capsys):
    console.setup_logging()
    console.setup_logging(3)
    log.info("routine")
    logging.getLogger("DeepSpeed").warning("noise")
    with console.progress("Training", 1) as meter:
        meter.advance()
    log.warning("trouble")
    assert re.fullmatch(r"[\d :-]+ \[rank 3\] warning: trouble\n", capsys.readouterr().err)
