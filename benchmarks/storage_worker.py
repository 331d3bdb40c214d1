"""The parts of benchmarks.storage that need torch."""

import json
import os
import shutil
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainer.base.storage import open_store
from trainer.engine.state import WEIGHT, Scalars, Shard
from trainer.engine.world import World
from trainer.job import Job
from trainer.state.manifest import Manifest
from trainer.state.output import Output
from trainer.train.checkpoints import Checkpoint, Checkpoints, Position, layout, open_checkpoint
from trainer.train.checkpoints.writer import ShardWriter

WIDTH = 3072
"""Flux's. One layer of this width is one shard of 38 MB."""


def round_trip(folder: Path, gigabytes: float) -> None:
    """Save and restore one tensor under many names, so that the process's memory is all overhead."""
    values = torch.rand(WIDTH * WIDTH)
    count = round(gigabytes * 1e9 / values.nbytes)
    shards = [Shard(f"layer.{index}", WEIGHT, (WIDTH, WIDTH), 0, values) for index in range(count)]
    writer = ShardWriter(folder / "shard-00000-00000000.safetensors", shards)
    writer.copy_out()
    files, tensors = (writer.finish(durable=False),), layout.combine([layout.describe(shards)])
    manifest: dict[str, Any] = {"files": files, "tensors": tensors}
    Checkpoint(open_store(folder), "", Manifest.model_construct(**manifest)).fill(shards)


@dataclass
class DeepSpeedState:
    """The very tensors that DeepSpeed saves at ZeRO stage 3, as our checkpoints see an engine."""

    zero: Any

    def shards(self) -> list[Shard]:
        return [
            Shard(f"layer.{group}.{index}", slot, part.shape, 0, part)
            for group, master in enumerate(self.zero.fp32_partitioned_groups_flat)
            for slot, flat in ({WEIGHT: master} | self.zero.optimizer.state[master]).items()
            if slot != "step"
            for index, part in enumerate(flat.detach().split(WIDTH * WIDTH))
        ]

    def scalars(self) -> Scalars:
        return {}

    def resume(self, scalars: Scalars) -> None:
        """DeepSpeed's step counts are still in place."""


def stall(folder: Path, gigabytes: float, rounds: int) -> None:
    """Our first save comes before any other, so it pays for all that happens only once."""
    job, world = _alone(folder)
    engine = _stepped_engine(world.device, layers=max(1, round(gigabytes * 1e9 / (12 * WIDTH * WIDTH))))
    state, checkpoints = DeepSpeedState(engine.optimizer), Checkpoints(job, Output(job), world)
    size = sum(shard.values.nbytes for shard in state.shards()) / 1e9
    rows = []
    for step in range(1, rounds + 1):
        began = time.monotonic()
        checkpoints.save(Position(step, step), state)
        paused = time.monotonic() - began
        checkpoints.wait()
        stored = time.monotonic() - began

        began = time.monotonic()
        engine.save_checkpoint(folder / "deepspeed")
        theirs = time.monotonic() - began
        shutil.rmtree(folder / "deepspeed")
        row = {"gigabytes": size, "stall": paused, "deepspeed": theirs, "ratio": paused / theirs, "stored": stored}
        rows.append({"what": f"save {step} on {world.device.type}, seconds", **row})

    sums = [shard.values.sum() for shard in state.shards()]
    for shard in state.shards():
        shard.values.zero_()
    began = time.monotonic()
    open_checkpoint(job.settings.output_dir).fill(state.shards())
    rows.append({"what": "restore", "gigabytes": size, "seconds": time.monotonic() - began})
    if not torch.equal(torch.stack(sums), torch.stack([shard.values.sum() for shard in state.shards()])):
        raise SystemExit("The restored state differs from the saved one.")
    (folder / "stall.json").write_text(json.dumps(rows))


def _alone(folder: Path) -> tuple[Job, World]:
    """A job on a miniature, of which checkpoints use only the settings."""
    from trainer.cluster.placement import Placement
    from trainer.commands.demo.pictures import draw_subject
    from trainer.config import Settings
    from trainer.families import miniature as miniatures
    from trainer.plan.prepare import prepare

    with socket.create_server(("127.0.0.1", 0)) as probe:
        placement = Placement("local", ("localhost",), (1,), 0, "127.0.0.1", probe.getsockname()[1])
    os.environ.update(placement.variables(0))
    settings = Settings(
        pretrained_model_name_or_path=str(miniatures.build("sd", folder / "model")),
        instance_data_dir=str(draw_subject(folder / "photos", side=48)),
        instance_prompt="a photo",
        output_dir=str(folder / "output"),
        work_dir=str(folder / "work"),
        checkpoints_total_limit=1,
    )
    return prepare(settings, placement), World.join()


def _stepped_engine(device: torch.device, layers: int) -> Any:
    from trainer.engine.ops import forbid_compiling

    forbid_compiling()
    import deepspeed

    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False, device=device) for _ in range(layers)))
    for layer in model:
        torch.nn.init.normal_(layer.weight, std=WIDTH**-0.5)
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    engine.backward(engine(torch.randn(1, WIDTH, dtype=torch.bfloat16, device=device)).square().mean())
    engine.step()
    return engine


if __name__ == "__main__":
    task, scratch, amount, *more = sys.argv[1:]
    if task == "stall":
        stall(Path(scratch), float(amount), int(more[0]))
    else:
        round_trip(Path(scratch), float(amount))
