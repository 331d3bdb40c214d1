"""The predicted traffic, against the collectives that real ranks ask torch for."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.harness import job_for, on_ranks
from tests.train.oracle import batches_of
from trainer.families.model import family_for
from trainer.plan.traffic import Traffic
from trainer.plan.workload import Workload
from trainer.train.model import TrainingModel

JOB = {"gradient_accumulation_steps": 2, "resolution": 32, "max_sequence_length": 8}


class Wiretap(TorchDispatchMode):
    """What a ring would send for each collective, by the size of its group."""

    def __init__(self):
        super().__init__()
        self.sent = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            ranks = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject))).size()
            size = max(sum(leaf.nbytes for leaf in tree_leaves(each) if torch.is_tensor(leaf)) for each in args)
            self.sent[ranks] += size * (ranks - 1) / ranks * (2 if "allreduce" in str(operator) else 1)
        return operator(*args, **kwargs or {})


def bytes_of_the_third_step(job):
    batches = batches_of(job)
    engine = batches._runtime.load_engine(job, TrainingModel(job, family_for(job.model, job.settings)))
    for step in (1, 2, 3):  # DeepSpeed spends the first on learning the order of the blocks
        with Wiretap() as wiretap:
            engine.step(step, batches.at(0), {"transformer": 1e-3})
    return wiretap.sent


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {"zero_stage": 0}),
        (2, {"zero_stage": 1}),
        (2, {"zero_stage": 2}),
        (2, {"zero_stage": 3, "layout": {"keep_gathered": True}}),
        (2, {"zero_stage": 3, "layout": {"keep_gathered": False, "recompute": 1}}),
        (4, {"zero_stage": 3, "layout": {"keep_gathered": False, "node_ranks": 2}}),
    ],
    ids=str,
)
def test_the_prediction_matches_the_bytes_counted(wide_flux, settings, ranks, options):
    job = job_for(ranks, **settings(pretrained_model_name_or_path=wide_flux, **JOB, **options))
    predicted = Traffic.of(Workload.of_job(job), job.settings, job.layout, ranks)
    counted = on_ranks(ranks, bytes_of_the_third_step, job)[0]
    assert counted.pop(ranks) == pytest.approx(predicted.among_all, rel=0.05)
    assert counted.total() == pytest.approx(predicted.within_node, rel=0.05)
