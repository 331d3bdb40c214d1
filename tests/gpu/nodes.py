"""Launchers as separate nodes of one machine: a GPU for each where there are enough, or else one for all."""

import math
import re
from contextlib import ExitStack
from pathlib import Path

import torch

from tests.harness import local_placement, master_weights
from tests.storage.launchers import Launcher
from trainer.cluster.gpus import visible_gpus
from trainer.models.opening import Opener
from trainer.models.weights import BaseWeights

COLLECTIVE = re.compile(r"NCCL INFO \w+: opCount .* count (\d+) .*\[nranks=(\d+)\]")


def without_tf32():
    torch.backends.cudnn.allow_tf32 = False


class Nodes(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.launchers = folder, []

    def start(self, settings, count=2, before=without_tf32, command=("train",)):
        """Each attempt's nodes have new disks."""
        place = {"num_machines": count, "main_process_ip": "127.0.0.1", "nproc_per_node": 1}
        place["main_process_port"] = local_placement(1).master_port
        started = []
        for node in range(count):
            own = self.folder / f"node-{len(self.launchers)}"
            own.mkdir()
            environ = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,COLL", "NCCL_DEBUG_FILE": str(own / "nccl")}
            environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "500"  # the watchdog's pause before it aborts
            if len(visible_gpus()) >= count:
                environ["CUDA_VISIBLE_DEVICES"] = str(node)
            else:
                environ |= {"NCCL_HOSTID": own.name, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
            flags = settings | place | {"machine_rank": node, "work_dir": own / "disk"}
            started.append(self.enter_context(Launcher(flags, own / "log", before, command, environ)))
            self.launchers.append(started[-1])
        return started

    def run(self, settings, count=2, **options):
        ends_with(0, self.start(settings, count, **options))

    def elements_through_nccl(self):
        """By its own log, in the collectives that the first node had with others."""
        collectives = COLLECTIVE.findall((self.folder / "node-0" / "nccl").read_text())
        return sum(int(count) * int(ranks) for count, ranks in collectives if ranks != "1")


def ends_with(code, launchers):
    codes = [launcher.wait() for launcher in launchers]
    said = "\n".join(launcher.log.read_text() for launcher in launchers)
    assert codes == [code] * len(launchers), said
    return said


def difference(settings, other_output):
    """Between two runs' weights, as a share of the update. Of a LoRA, that is its B matrices."""
    base = BaseWeights(Opener(Path(settings["work_dir"])).open(settings["pretrained_model_name_or_path"]))
    ours, theirs = master_weights(settings["output_dir"]), master_weights(other_output)
    assert ours.keys() == theirs.keys()
    names = [name for name in ours if ".lora_A." not in name]
    update = sum((ours[name] - (base.tensor(name) if name in base else 0)).square().sum() for name in names)
    return math.sqrt(sum((ours[name] - theirs[name]).square().sum() for name in names) / update)
