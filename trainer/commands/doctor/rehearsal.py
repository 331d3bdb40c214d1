"""`doctor --train`: a miniature job on the real nodes, through the same code as `train`."""

import logging
import secrets
import shutil
from pathlib import Path

from ...base import storage
from ...cluster.agreement import check_shared_output, facts_of
from ...cluster.placement import Placement
from ...cluster.rendezvous import Rendezvous
from ...cluster.supervisor import module_command, run_workers
from ...config import Settings
from ...job import Job
from ...plan.prepare import prepare
from ...state.claim import claim
from ..launch import write_job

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


def rehearse(rendezvous: Rendezvous, folder: Path, output_dir: str | None) -> None:
    """`folder` is this node's, and holds the model and the photos. Rank 0 leaves its verdict there."""
    ranks = rendezvous.placement.world_size
    name = rendezvous.agree(note=f"doctor-{secrets.token_hex(4)}")
    output = f"{(output_dir or str(folder)).rstrip('/')}/{name}"
    job = _job(rendezvous, rendezvous.placement, folder, output, zero_stage=3)
    rendezvous.agree(rendezvous.run_interruptibly(lambda: facts_of(job)))
    try:
        with rendezvous.holding(claim(job, rendezvous.is_leader, rendezvous.stop)):
            check_shared_output(rendezvous, output)
            log.info("Training a miniature on %d ranks, and stopping it", ranks)
            run_workers(
                rendezvous, module_command("commands.doctor.worker", "interrupt", write_job(job, rendezvous)), folder
            )
            rendezvous.agree()
            if not rendezvous.placement.local_rank:
                shutil.rmtree(job.work_dir)  # as on a new node, the output is all that is left
            rendezvous.agree()
            log.info("Resuming it")
            run_workers(rendezvous, module_command("worker", write_job(job, rendezvous)), folder)

            log.info("Training the same in one plain process")
            alone = Placement("local", ("localhost",), (1,), 0, "localhost", 0)
            plain = _job(
                rendezvous, alone, folder, str(folder / "plain"), zero_stage=0, gradient_accumulation_steps=ranks
            )
            compare = module_command("commands.doctor.worker", "compare", folder, write_job(plain, rendezvous), output)
            run_workers(rendezvous, compare, folder)
    finally:
        if rendezvous.is_leader:
            rendezvous.run_to_completion(lambda: _remove(output))


def _job(rendezvous: Rendezvous, placement: Placement, folder: Path, output: str, **layout: int) -> Job:
    places = {
        "pretrained_model_name_or_path": str(folder / "model"),
        "instance_data_dir": str(folder / "photos"),
        "work_dir": str(folder / "work"),
        "output_dir": output,
    }
    return rendezvous.run_interruptibly(lambda: prepare(Settings.model_validate(RECIPE | places | layout), placement))


def _remove(output: str) -> None:
    if storage.is_remote(output):
        store = storage.open_store(output)
        store.delete(store.list())
    else:
        shutil.rmtree(Path(output).expanduser(), ignore_errors=True)
