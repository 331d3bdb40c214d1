"""One run, disturbed round after round, must end as if nothing had happened.

SOAK_ROUNDS=100 SOAK_SEED=1 pytest -s tests/cluster/test_soak.py

The seed decides the layouts, the victims and the moments. What each process has reached by then is left to chance.
"""

import os
import random
import re
import shutil
import signal
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress

import psutil
from botocore.retries.standard import ExponentialBackoff

from tests.harness import master_weights, metrics, train
from tests.storage.buckets import bucket, flaky  # noqa: F401
from tests.storage.launchers import start_nodes, wait_until
from tests.storage.test_resuming import distance
from trainer.base.storage import local_copy, open_store, s3
from trainer.cluster import supervisor
from trainer.state.catalog import complete_manifests

from .minio_fixture import s3_server  # noqa: F401

ROUNDS = int(os.environ.get("SOAK_ROUNDS", 5))
SEED = int(os.environ.get("SOAK_SEED", 0))
SHAPES = [(1, 1), (1, 1), (1, 2), (2, 1), (2, 1), (3, 1)]  # nodes, and ranks on each
BLOWS = [("launcher", signal.SIGKILL), ("worker", signal.SIGKILL)] * 2
BLOWS += [("launcher", signal.SIGTERM), ("worker", signal.SIGUSR1)]
# A large epsilon, or Adam would blow the rounding of gradients that are nearly zero up into whole steps.
RECIPE = {"global_batch_size": 6, "learning_rate": 1e-4, "adam_epsilon": 1e-4, "train_text_encoder": True}


def _shrink_sizes_and_waits():
    s3.PART = 64 << 10
    supervisor.GRACE_SECONDS = 1
    ExponentialBackoff.delay_amount = lambda *_: 0.01


def disturbed_attempt(place, job, folder, chance):
    """Returns how the attempt was disturbed."""
    nodes, ranks_each = chance.choice(SHAPES)
    stage = chance.randrange(4)
    batch = {"train_batch_size": 6 // (nodes * ranks_each), "zero_stage": stage}
    (victim, number), node, rank = chance.choice(BLOWS), chance.randrange(nodes), chance.randrange(ranks_each)
    # Moments are counted in requests to the bucket, so that they cover every phase however slow the machine is.
    kind, count = chance.choice([("", 40), ("checkpoint-", 40), ("shard-", 20), ("uploadId", 10), ("manifest", 8)])
    left, delay, moment = [chance.randrange(count)], chance.choice([0, 0, chance.random() / 3]), threading.Event()
    noise = flaky(random.Random(chance.random()), 0.05)

    def fault(request):
        left[0] -= kind in request.path
        if left[0] < 0:
            moment.set()
        return noise(request)

    place.proxy.fault = fault
    with ExitStack() as stack:
        launchers = start_nodes(stack, job | batch, folder, nodes, ranks_each, _shrink_sizes_and_waits)
        wait_until(lambda: moment.wait(0.5) or not launchers[node].process.is_alive())
        time.sleep(delay)
        targets = launchers[node].workers() if victim == "worker" else []
        with suppress(psutil.NoSuchProcess):
            (targets[rank % len(targets)].send_signal if targets else launchers[node].signal)(number)
        codes = [launcher.wait() for launcher in launchers]
    logs = "\n".join(launcher.log.read_text() for launcher in launchers)
    assert set(codes) <= ({0, 75, 1, -signal.SIGKILL} if number == signal.SIGKILL else {0, 75}), logs
    assert "damaged" not in logs and "Traceback" not in logs, logs
    return "finished first" if set(codes) == {0} else f"{number.name} to a {'worker' if targets else 'launcher'}"


def test_a_disturbed_run_ends_with_the_weights_of_an_undisturbed_one(request, settings, tmp_path):
    place, chance = request.getfixturevalue("bucket"), random.Random(SEED)
    store = open_store(place.url())
    job = settings(output_dir=place.url(), checkpointing_steps=1, max_idle_restarts=ROUNDS + 1, **RECIPE)
    stored, tally = 0, Counter()
    for number in range(1, ROUNDS + 1):
        # The rate is constant, so moving the end changes no step, and lets some rounds be hit while they export.
        steps = stored + chance.randint(1, 4)
        ending = disturbed_attempt(place, job | {"max_train_steps": steps}, tmp_path, chance)
        place.proxy.fault = lambda request: None
        for disk in tmp_path.glob("disk-*"):
            if chance.random() < 0.7:
                shutil.rmtree(disk, ignore_errors=True)
        newest = next((manifest.step for manifest in complete_manifests(store)), 0)
        assert newest >= stored, f"round {number} lost a checkpoint"
        stored = newest
        tally.update({ending: 1, "left an open upload": int(bool(place.open_uploads()))})
        print(f"{time.strftime('%X')} round {number}: {ending}; step {stored} is stored")

    last = stored + 2
    with ExitStack() as stack:
        (launcher,) = start_nodes(stack, job | {"max_train_steps": last}, tmp_path, 1, 1, _shrink_sizes_and_waits)
        assert launcher.wait() == 0, launcher.log.read_text()
    disturbed = local_copy(place.url(), tmp_path / "copy")
    calm = settings(name="calm", train_batch_size=6, **RECIPE)
    before_last = master_weights(train(**calm | {"max_train_steps": last - 1}))
    calm = train(**calm | {"max_train_steps": last})

    error, one_step = (distance(weights, master_weights(calm)) for weights in (master_weights(disturbed), before_last))
    print(f"\n{ROUNDS} rounds, {last} steps, {dict(tally)}; the weights differ by {error / one_step:.1e} of one step")
    assert error < 0.05 * one_step
    assert [row["step"] for row in metrics(disturbed)] == list(range(1, last + 1))
    assert _names(store.list()) == _names(open_store(calm).list()) - Counter([".dreamfleet/run.json.lock"])
    assert place.open_uploads() == []


def _names(keys):
    return Counter(re.sub(r"shard-.*", "shard", key) for key in keys)
