"""Blocks that come from host memory give the very bits that resident ones do, and arrive before they are needed."""

import weakref
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import architectures
from tests.engine.test_quantised import assert_same_weights
from tests.harness import job_for, metrics, on_ranks, train
from tests.train.oracle import batches_of
from tests.train.test_sharding import compile_without_generating_code
from trainer.engine.streaming import Streamer
from trainer.families.model import family_for
from trainer.plan.traffic import over_pcie
from trainer.plan.workload import Workload
from trainer.train.model import TrainingModel

LORA = {"rank": 4, "learning_rate": 1e-2, "gradient_checkpointing": True}
PREVIEWS = {"validation_prompt": ("sks",), "num_validation_images": 1, "dino_model": "none", "clip_model": "none"}
STREAMED = {"offload_param_device": "cpu"}


def assert_same_run(output, expected):
    assert_same_weights(output, expected)
    pictures = [{file.name: file.read_bytes() for file in each.rglob("*.png")} for each in (output, expected)]
    assert pictures[0] == pictures[1]
    return pictures[0]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("flux", PREVIEWS),
        ("sdxl", {"base_precision": "nf4", "train_text_encoder": True, "gradient_accumulation_steps": 2}),
        *((kind, PREVIEWS | {"fp8_base": True}) for kind in ("qwen-image", "flux2-dev", "z-image")),
    ],
)
def test_a_run_that_stops_and_changes_its_place_equals_a_resident_one(settings, kind, options):
    resident = train(**settings(kind, "resident", **LORA, **options))
    job = settings(kind, **LORA, **options, **STREAMED)
    assert len(metrics(train(**job, stop_at=1))) == 1
    pictures = assert_same_run(train(**job, layout={"streamed_blocks": 2}), resident)
    assert bool(pictures) == ("validation_prompt" in options)


@pytest.mark.families
def test_compiled_blocks_are_the_same_streamed(settings):
    job = LORA | PREVIEWS | {"base_precision": "int8", "compile": "on", "before": compile_without_generating_code}
    assert assert_same_run(train(**settings(**job, **STREAMED)), train(**settings(name="resident", **job)))


@pytest.mark.families
def test_two_ranks_stream_the_same_class_images_and_weights(settings, tmp_path):
    job = LORA | {"with_prior_preservation": True, "class_prompt": "a toy", "num_class_images": 3, "use_ema": True}
    outputs = [
        train(2, **settings(name=name, class_data_dir=str(tmp_path / f"class-{name}"), **job, **place))
        for name, place in [("streamed", STREAMED), ("resident", {})]
    ]
    assert_same_weights(*outputs)
    drawn = [sorted(file.read_bytes() for file in (tmp_path / f"class-{each.name}").glob("*.png")) for each in outputs]
    assert len(drawn[0]) == 3
    assert drawn[0] == drawn[1]


@pytest.mark.families
def test_a_streamed_run_resumes_resident(settings):
    train(**settings(**LORA, **STREAMED), stop_at=1)
    assert_same_weights(train(**settings(**LORA)), train(**settings(name="resident", **LORA)))


class LateBus(TorchDispatchMode):
    """A stream whose copies land only when they are waited for, and leave NaN until then."""

    def __init__(self):
        super().__init__()
        self.is_current, self.queue, self.begun = False, [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if self.is_current and operator is torch.ops.aten.copy_.default:
            self.queue.append((args[0].numpy(), args[1].numpy()))
            self.begun += 1
            return args[0].fill_(torch.nan)
        return operator(*args, **kwargs or {})

    @contextmanager
    def stream(self, _):
        self.is_current = True
        yield
        self.is_current = False

    def wait_stream(self, _):
        while self.queue:
            target, source = self.queue.pop()
            target[:] = source


def test_each_block_is_copied_ahead_once_the_order_is_known(monkeypatch):
    bus = LateBus()
    monkeypatch.setattr(torch.cpu, "stream", bus.stream)
    monkeypatch.setattr(torch.cpu, "current_stream", lambda: bus)
    streamer, blocks = Streamer(torch.device("cpu")), [(torch.full((4,), float(index)),) for index in range(4)]

    def on_their_way(order):
        for index in order:
            with bus:
                (copy,) = streamer.fetch(blocks[index])
            assert copy.tolist() == [index] * 4
            yield [int(source[0]) for _, source in bus.queue]

    step, picture = [0, 2, 1, 3, 3, 1, 2, 0], [0, 2, 1, 3]
    list(on_their_way(2 * step))
    assert list(on_their_way(step)) == [[2], [1], [3], [], [1], [2], [0], []]
    list(on_their_way(2 * picture))
    assert list(on_their_way(picture)) == [[2], [1], [3], [0]]


def copies_in_the_third_step(job):
    """Their bytes, and the most that were alive at once."""
    batches, begin = batches_of(job), Streamer._begin_copying
    engine = batches._runtime.load_engine(job, TrainingModel(job, family_for(job.model, job.settings)))
    sizes, storages, alive = [], [], []

    def counted(streamer, block):
        begin(streamer, block)
        sizes.append(sum(each.nbytes for each in block))
        storages.append(weakref.ref(streamer._copy[0].untyped_storage()))
        alive.append(sum(storage() is not None for storage in storages))

    Streamer._begin_copying = counted
    for step in (1, 2, 3):
        sizes.clear()
        engine.step(step, batches.at(0), {"transformer": 1e-3})
    return sum(sizes), max(alive)


def test_two_blocks_are_on_the_device_at_most_and_the_planner_counts_their_bytes(settings, tmp_path):
    deep = architectures.write("flux", tmp_path / "deep", "cpu", shrink=True, num_layers=2, num_single_layers=20)
    model = {"pretrained_model_name_or_path": str(deep), "resolution": 32, "max_sequence_length": 8}
    job = job_for(**settings(**LORA, **STREAMED, **model), layout={"streamed_blocks": 18})
    ((copied, alive),) = on_ranks(1, copies_in_the_third_step, job)
    assert alive == 2
    assert copied <= over_pcie(Workload.of_job(job), job.settings, job.layout, 1) <= 1.15 * copied
