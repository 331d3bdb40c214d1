"""`doctor --train`: a miniature job on the real nodes, through the same code as `train`."""

import logging
import secrets
import shutil
from pathlib import Path

from .. import planning, storage
from ..cluster import Placement
from ..cluster.agreement import check_shared_output, facts_of
from ..cluster.fleet import Fleet
from ..cluster.launch import write_job
from ..cluster.workers import module_command, run_workers
from ..config import Settings
from ..job import Job

log = logging.getLogger(__name__)

RECIPE = {
    "instance_prompt": "a photo of sks robot",
    "train_text_encoder": True,
    "max_train_steps": 6,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-4,  # or Adam would blow mere rounding noise up into whole steps
    "mixed_precision": "no",
    "allow_tf32": False,
    "compile": "off",
}


def rehearse(fleet: Fleet, folder: Path, output_dir: str | None) -> None:
    """`folder` is this node's, and holds the model and the photos. Rank 0 leaves its verdict there."""
    ranks = fleet.placement.world_size
    name = fleet.agree(note=f"doctor-{secrets.token_hex(4)}")
    output = f"{(output_dir or str(folder)).rstrip('/')}/{name}"
    job = _job(fleet, fleet.placement, folder, output, zero_stage=3)
    fleet.agree(fleet.attend(lambda: facts_of(job)))
    try:
        with fleet.holding(storage.claim(job, fleet.is_leader, fleet.stop)):
            check_shared_output(fleet, output)
            log.info("Training a miniature Flux on %d ranks, and stopping it", ranks)
            run_workers(fleet, module_command("doctor.worker", "interrupt", write_job(job, fleet)), folder)
            fleet.agree()
            if not fleet.placement.local_rank:
                shutil.rmtree(job.work_dir)  # as on a new node, the output is all that is left
            fleet.agree()
            log.info("Resuming it")
            run_workers(fleet, module_command("worker", write_job(job, fleet)), folder)

            log.info("Training the same in one plain process")
            alone = Placement("local", ("localhost",), (1,), 0, "localhost", 0)
            plain = _job(fleet, alone, folder, str(folder / "plain"), zero_stage=0, gradient_accumulation_steps=ranks)
            compare = module_command("doctor.worker", "compare", folder, write_job(plain, fleet), output)
            run_workers(fleet, compare, folder)
    finally:
        if fleet.is_leader:
            fleet.see_through(lambda: _remove(output))


def _job(fleet: Fleet, placement: Placement, folder: Path, output: str, **layout: int) -> Job:
    places = {
        "pretrained_model_name_or_path": str(folder / "model"),
        "instance_data_dir": str(folder / "photos"),
        "work_dir": str(folder / "work"),
        "output_dir": output,
    }
    return fleet.attend(lambda: planning.prepare(Settings.model_validate(RECIPE | places | layout), placement))


def _remove(output: str) -> None:
    if storage.is_remote(output):
        store = storage.open_store(output)
        store.delete(store.list())
    else:
        shutil.rmtree(Path(output).expanduser(), ignore_errors=True)
