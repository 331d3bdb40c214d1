"""Neither `batch` nor `quality` replaces what it did not write. The names tried are those that they write."""

import random
import shutil
from contextlib import suppress

import pytest

from tests.batch.test_batch import batch
from tests.batch.test_quality import evaluate, scoring_models  # noqa: F401
from tests.storage.test_users_files import BYSTANDERS, PREVIEWS, contents, plant
from trainer.base.errors import BadInput

pytestmark = pytest.mark.families


def written_in(folder):
    return sorted(name for name in contents(folder) if ".dreamfleet" not in name and "checkpoint-" not in name)


def test_a_batch_aimed_at_a_users_files_leaves_them_unchanged(workers, runs_file, tmp_path):
    shared = PREVIEWS | {"export_prompt": ["sks"], "export_num_images": 1, "max_train_steps": 1}
    assert batch(runs_file({"output_dir": str(tmp_path / "seen")}, **shared))[0] == 0
    dice, ours = random.Random(0), written_in(tmp_path / "seen")
    planted = [
        plant(tmp_path / f"out-{number}", [name, *dice.sample(BYSTANDERS, 2)]) for number, name in enumerate(ours)
    ]
    assert len(ours) > 8 and batch(runs_file(*[{}] * len(ours), file="again.yaml", **shared))[0] == 2
    for number, before in enumerate(planted):
        assert before.items() <= contents(tmp_path / f"out-{number}").items()


def test_quality_aimed_at_a_users_files_leaves_them_unchanged(evaluate, workers, tmp_path):  # noqa: F811
    evaluate()
    ours, results = written_in(tmp_path / "results"), tmp_path / "results"
    for names in ([name for name in ours if not name.startswith("class-images/")], ours):
        shutil.rmtree(results)
        before = plant(results, [*names, "quality.json", "asked.json"])
        with suppress(BadInput):
            evaluate()
        assert before.items() <= contents(results).items()
