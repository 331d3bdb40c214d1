"""The main job at full size: two launchers with no shared disk, ZeRO-3 over NCCL, a bucket, a kill and a restart.

python -m benchmarks.two_nodes sd15 --photos DIR --output s3://BUCKET/PATH
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.base.storage import local_copy, open_store
from trainer.cluster.gpus import visible_gpus
from trainer.cluster.network import free_port
from trainer.state.status import read_status

from .cases import CLASS_PROMPT, PROMPT
from .measure import measure

STEPS = 2
JOBS: dict[str, dict[str, Any]] = {
    "sd15": {
        "train_text_encoder": True,
        "with_prior_preservation": True,
        "class_prompt": CLASS_PROMPT,
        "num_class_images": 4,
        "num_inference_steps": 2,
    },
    "flux": {"use_8bit_adam": False, "offload_optimizer_device": "none"},
}


@contextlib.contextmanager
def launchers(settings: dict[str, Any], scratch: Path, attempt: int) -> Iterator[list[subprocess.Popen[bytes]]]:
    """On temporary folders that last no longer than they do. They are killed when the block ends."""
    gpus = visible_gpus()
    settings = settings | {"num_machines": 2, "main_process_ip": "127.0.0.1", "main_process_port": free_port()}
    with contextlib.ExitStack() as stack:
        started = []
        for node in range(2):
            disk = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            own = {"machine_rank": node, "nproc_per_node": 1, "work_dir": disk}
            environ = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(scratch / f"nccl-{attempt}-{node}.log")}
            if len(gpus) == 1:
                environ |= {"NCCL_HOSTID": f"node-{node}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
                own["gpu_memory"] = gpus[0].memory // 2**31
            elif gpus:
                own["gpu_ids"] = node
            flags = [f"--{name}={value}" for name, value in (settings | own).items()]
            started.append(subprocess.Popen([sys.executable, "-m", "trainer", *flags], env=os.environ | environ))
            stack.callback(started[-1].wait)
            stack.callback(started[-1].kill)
        yield started


def killed_and_restarted(settings: dict[str, Any], scratch: Path) -> dict[str, Any]:
    store, began = open_store(settings["output_dir"]), time.perf_counter()
    with launchers(settings, scratch, 1) as nodes:
        while not store.list(f"checkpoint-{STEPS // 2}/manifest.json"):
            if any(node.poll() is not None for node in nodes):
                raise SystemExit("The first attempt ended by itself.")
            time.sleep(0.1)
    kept = read_status(store).checkpoints
    with launchers(settings, scratch, 2) as nodes:
        if any(node.wait() for node in nodes):
            raise SystemExit("The second attempt failed.")
    attempts, steps = (
        [json.loads(row) for row in store.read(f"{name}.jsonl").splitlines()] for name in ("attempts", "metrics")
    )
    if [row["step"] for row in attempts] != [0, STEPS // 2] or [row["step"] for row in steps] != [*range(1, STEPS + 1)]:
        raise SystemExit(f"The job did not go on from half-way: it had {kept}, and its attempts are {attempts}.")
    log = scratch / "nccl-2-0.log"
    return {
        "seconds": round(time.perf_counter() - began),
        "losses": [round(row["loss"], 4) for row in steps],
        "nccl_transport": log.read_text().partition("Using network ")[2].split()[0] if log.exists() else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.two_nodes", description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=JOBS)
    parser.add_argument("--photos", required=True)
    parser.add_argument("--output", required=True, help="an empty s3:// prefix")
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "dreamfleet-benchmarks"))
    parser.add_argument("--double_blocks", type=int, default=6, help="of Flux, which gets twice as many single ones")
    parser.add_argument("--rehearse", action="store_true", help="with a toy model, on a CPU")
    options = parser.parse_args()
    scratch = options.scratch / f"two-nodes-{options.model}"
    scratch.mkdir(parents=True)

    def step(target: str, *arguments: Any) -> dict[str, Any]:
        result = measure(target, *arguments, log=scratch / f"{target}.log", limit=600, environment={})
        if "error" in result:
            raise SystemExit(f"{target}: {result['error']}")
        return result

    depth = {"num_layers": options.double_blocks, "num_single_layers": 2 * options.double_blocks}
    step(
        "ours.write_model", options.model, scratch / "model", options.rehearse, depth if options.model == "flux" else {}
    )
    settings = JOBS[options.model] | {
        "pretrained_model_name_or_path": scratch / "model",
        "instance_data_dir": options.photos,
        "instance_prompt": PROMPT,
        "output_dir": f"{options.output}/run",
        "zero_stage": 3,
        "max_train_steps": STEPS,
        "checkpointing_steps": STEPS // 2,
        "checkpoints_total_limit": 1,
        "learning_rate": 1e-4,
    }
    if "class_prompt" in settings:
        settings["class_data_dir"] = f"{options.output}/class"
    if options.rehearse:
        settings["resolution"] = 64
    result = killed_and_restarted(settings, scratch)
    export = local_copy(settings["output_dir"], scratch, lambda key: not key.startswith("checkpoint-"))
    check = step("ours.check_export", settings | {"output_dir": export})
    print(json.dumps(result | {"export_loaded_by_stock_diffusers": check["export_loaded_by_stock_diffusers"]}))
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
