"""The real worker, whose last rank waits once in mid-run for the file $STAGE/go, so that no test races the training."""

import os
import time
from pathlib import Path

from trainer import worker
from trainer.cluster.heartbeat import serve

STAGE = Path(os.environ["STAGE"])
PAUSE_AT = 3


def work(stop):
    from trainer.engine.base import Engine

    take_step = Engine.step

    def pause_and_step(engine, step, *arguments):
        if step == PAUSE_AT and engine.world.rank == engine.world.size - 1 and not (STAGE / "paused").exists():
            (STAGE / "paused").touch()
            while not (stop.is_set() and (STAGE / "go").exists()):
                time.sleep(0.1)
        return take_step(engine, step, *arguments)

    Engine.step = pause_and_step
    worker.work(stop)


if __name__ == "__main__":
    serve(work)
