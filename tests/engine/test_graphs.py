"""A CUDA graph cannot record a value that travels to or from the host. That much can be checked without a GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.families.kinds import TRANSFORMERS, spec_of
from tests.harness import job_for, on_ranks
from tests.train.oracle import batches_of
from trainer.families.model import family_for
from trainer.train.model import TrainingModel


class HostTraffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if (tags and "aten.index." not in str(operator)) or operator is torch.ops.aten.lift_fresh.default:
            self.found.add(str(operator))
        return operator(*args, **kwargs or {})


def host_traffic_in_the_passes(job):
    batches = batches_of(job)
    engine = batches._runtime.load_engine(job, TrainingModel(job, family_for(job.model, job.settings)))
    batch = batches.at(0)[0].tensors
    with HostTraffic() as traffic:
        engine.assembly(batch)[0].backward()
    return traffic.found


@pytest.mark.parametrize("kind", [kind for kind in TRANSFORMERS if spec_of(kind).has_fixed_shapes])
def test_the_passes_can_be_recorded(settings, kind):
    assert on_ranks(1, host_traffic_in_the_passes, job_for(**settings(kind, rank=4))) == [set()]
