"""A LoRA is exported while its last checkpoint is being stored, and appears only after it."""

import threading
from functools import partial
from pathlib import Path

import pytest

from tests.harness import train
from trainer.base.errors import Failure
from trainer.models.layout import LORA_FILE
from trainer.train import export
from trainer.train.checkpoints import Checkpoints
from trainer.train.checkpoints.commit import Committer


def slow_disk(failing):
    """No checkpoint is stored until the run waits for it. Then either that or the export fails."""
    awaited, wait, commit = threading.Event(), Checkpoints.wait, Committer.commit

    def commit_late(committer, *arguments):
        awaited.wait()
        if failing == "checkpoint":
            raise Failure(f"It failed beside {len(list(committer.output.folder.rglob(LORA_FILE)))} export.")
        return commit(committer, *arguments)

    def fail(*_):
        raise Failure("The export failed.")

    Checkpoints.wait, Committer.commit = lambda checkpoints: (awaited.set(), wait(checkpoints)), commit_late
    if failing == "export":
        export.write_kohya = fail


def test_an_export_whose_checkpoint_fails_never_appears(settings):
    chosen = settings(rank=2, max_train_steps=1)
    with pytest.raises(Failure, match="It failed beside 1 export"):
        train(**chosen, before=partial(slow_disk, "checkpoint"))
    assert not list(Path(chosen["output_dir"]).rglob(LORA_FILE))


def test_an_export_that_fails_leaves_the_last_checkpoint(settings):
    chosen = settings(rank=2, max_train_steps=1)
    with pytest.raises(Failure, match="The export failed"):
        train(**chosen, before=partial(slow_disk, "export"))
    assert Path(chosen["output_dir"], "checkpoint-1/manifest.json").exists()
