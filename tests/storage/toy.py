"""An engine that only holds state, cut over the ranks in several ways. Each element's value is known in advance."""

import functools
import math
import zlib

import pytest
import torch

from tests.harness import job_for, on_ranks
from trainer.base.storage import rate_limit
from trainer.engine.state import Shard
from trainer.engine.world import World
from trainer.state.output import Output
from trainer.train.checkpoints import Checkpoints, Position

PARAMETERS = {
    "unet.conv.weight": (37, 11, 3, 3),
    "unet.conv.bias": (37,),
    "unet.gate": (),
    "unet.proj.weight": (200, 99),
}
ADAM = {"weight": torch.float32, "exp_avg": torch.float32, "exp_avg_sq": torch.float32}
ODDITIES = {"weight": torch.bfloat16, "codes": torch.uint8, "rows": torch.float32, "count": torch.int64}


@pytest.fixture
def toy_job(settings):
    """A real job, of which a toy's checkpoints use the settings and the folders."""
    return lambda ranks=1, **changes: job_for(ranks, **settings("sd", **{"max_train_steps": 10_000} | changes))


def shape_of(name, slot):
    return {"rows": PARAMETERS[name][:1], "count": ()}.get(slot, PARAMETERS[name])


def expected(name, slot, dtype, step):
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {slot} {step}".encode()))
    return (torch.rand(math.prod(shape_of(name, slot)), generator=generator) * 200).to(dtype)


class Toy:
    """`cut`: "each" tensor over all ranks, one "flat" buffer over all ranks, or "replicated" with rank 0 as owner."""

    def __init__(self, rank, size, cut="each", slots=ADAM):
        self.held, self.resumed, self.step = [], None, 0
        for slot, dtype in slots.items():
            sizes = {name: math.prod(shape_of(name, slot)) for name in PARAMETERS}
            before = 0
            for name, numel in sizes.items():
                share = math.ceil((sum(sizes.values()) if cut == "flat" else numel) / size)
                edges = [min(max(r * share - before, 0), numel) for r in (rank, rank + 1)]
                start, stop = (0, numel) if cut == "replicated" else edges
                before += numel if cut == "flat" else 0
                values = torch.zeros(stop - start, dtype=dtype)
                self.held.append(
                    Shard(name, slot, shape_of(name, slot), start, values, cut != "replicated" or not rank)
                )

    def go_to(self, step):
        self.step = step
        for shard in self.held:
            shard.values.copy_(expected(shard.name, shard.slot, shard.values.dtype, step)[shard.start : shard.stop])

    def is_at(self, step):
        return all(
            torch.equal(s.values, expected(s.name, s.slot, s.values.dtype, step)[s.start : s.stop]) for s in self.held
        )

    def shards(self):
        return self.held

    def scalars(self):
        return {"updates": self.step, "loss_scale": 0.1 * self.step}

    def resume(self, scalars):
        self.resumed = scalars


join = functools.cache(World.join)


def begin(job, cut="each", slots=ADAM):
    """On a rank: restore, as a worker does."""
    rate_limit.WRITE_INTERVAL = 0  # a toy's checkpoints follow one another within milliseconds
    world = join()
    toy = Toy(world.rank, world.size, cut, slots)
    checkpoints = Checkpoints(job, Output(job), world)
    return toy, checkpoints, checkpoints.restore(toy)


def advance(job, steps, cut="each", slots=ADAM):
    """On a rank: restore, check every element, then save each of `steps`. Returns the step that was restored."""
    toy, checkpoints, position = begin(job, cut, slots)
    if position.step:
        assert toy.is_at(position.step)
        assert toy.resumed == {"updates": position.step, "loss_scale": 0.1 * position.step}
        assert position.samples == 7 * position.step
    for step in steps:
        save(toy, checkpoints, step)
    checkpoints.wait()
    return position.step


def save(toy, checkpoints, step):
    toy.go_to(step)
    checkpoints.save(Position(step, 7 * step), toy)
    toy.go_to(-1)  # training goes on at once, and must not reach the checkpoint


def run(job, *steps, cut="each", slots=ADAM):
    """One attempt on real ranks. Returns the step that it restored."""
    return on_ranks(job.world_size, advance, job, steps, cut, slots)[0]


def steps_in(store):
    """Of the folders that hold anything, found without the code under test."""
    return sorted({int(key.split("/")[0].removeprefix("checkpoint-")) for key in store.list("checkpoint-")})


def shard_keys(store, step):
    return [key for key in store.list(f"checkpoint-{step}/") if key.endswith(".safetensors")]


def flip_byte(store, key, offset):
    content = bytearray(store.read(key))
    content[offset] ^= 1
    store.write(key, bytes(content))
