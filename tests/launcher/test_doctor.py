"""`doctor`, with real workers. tests/cluster runs it across two nodes."""

from contextlib import ExitStack

import pytest

from tests.harness import local_placement
from tests.storage.launchers import Launcher


def findings(launcher):
    return {tuple(line.split()[1:3]) for line in launcher.log.read_text().splitlines()}


def test_the_rehearsal_passes_with_a_launcher_for_each_rank_and_leaves_nothing(tmp_path):
    placement = local_placement(2)
    with ExitStack() as stack:
        launchers = [
            stack.enter_context(
                Launcher(
                    {"work_dir": tmp_path / "work"},
                    tmp_path / f"{rank}.log",
                    command=("doctor", "--train"),
                    environ=placement.variables(rank),
                )
            )
            for rank in range(2)
        ]
        assert [launcher.wait() for launcher in launchers] == [0, 0], launchers[0].log.read_text()
    assert {("ok", "torch"), ("ok", "all-reduce"), ("ok", "training")} <= findings(launchers[0])
    assert not [path for path in (tmp_path / "work").rglob("*") if path.is_file()]


def _lose_the_momentum_on_resuming():
    from trainer.train.checkpoints import Checkpoint

    fill = Checkpoint.fill
    Checkpoint.fill = lambda checkpoint, shards: fill(checkpoint, [each for each in shards if each.slot != "exp_avg"])


@pytest.mark.families
def test_the_rehearsal_notices_a_resume_that_is_not_exact(tmp_path):
    settings = {"work_dir": tmp_path / "work", "output_dir": tmp_path / "output"}
    with Launcher(settings, tmp_path / "log", _lose_the_momentum_on_resuming, ("doctor", "--train")) as launcher:
        assert launcher.wait() == 1, launcher.log.read_text()
    assert {("ok", "output"), ("problem", "training")} <= findings(launcher)
    assert not [path for path in (tmp_path / "output").rglob("*") if path.is_file()]
