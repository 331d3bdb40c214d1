"""The planner's model of the network, as a table: Flux on 80 GB cards in nodes of eight. Nothing is measured."""

import tempfile
from pathlib import Path

from trainer.cluster.placement import Placement
from trainer.commands.demo.pictures import draw_subject
from trainer.config import Settings
from trainer.job import Layout
from trainer.plan.prepare import prepare
from trainer.plan.traffic import Traffic
from trainer.plan.workload import Workload

from . import architectures

LINKS = {"PCIe 4": 20e9, "100 Gb/s Ethernet": 12.5e9, "4 × 200 Gb/s InfiniBand": 100e9}
"""Bytes a second, assumed, through the slowest link of a ring."""
NODE = 8


def row(folder: Path, method: str, ranks: int) -> list[str]:
    settings = Settings(
        pretrained_model_name_or_path=str(folder / "flux"),
        instance_data_dir=str(folder / "photos"),
        instance_prompt="a photo",
        output_dir=str(folder / "output"),
        work_dir=str(folder),
        method=method,
        gpu_memory=79,
    )
    slots = (min(ranks, NODE),) * max(1, ranks // NODE)
    job = prepare(settings, Placement("model", ("node",) * len(slots), slots, 0, "127.0.0.1", 0), weights=False)
    work = Workload.of_job(job)
    ours, stock = (Traffic.of(work, job.settings, each, ranks).among_all for each in (job.layout, Layout(zero_stage=3)))
    seconds = (f"{ours / rate:.2g}" for rate in LINKS.values())
    return [method, str(ranks), str(job.layout.zero_stage), f"{ours / 1e9:.3g}", f"{stock / 1e9:.3g}", *seconds]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        architectures.write("flux", folder / "flux", "meta")
        draw_subject(folder / "photos", side=1024)
        rows = [row(folder, "full", ranks) for ranks in (4, 8, 16, 32, 64)]
        rows += [row(folder, "lora", ranks) for ranks in (4, 64)]
    head = ["Method", "GPUs", "ZeRO stage", "GB a step", "GB, stock ZeRO-3", *(f"s on {link}" for link in LINKS)]
    for cells in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
