"""The loss on photos that are never trained on. It turns upward when a run begins to learn its own by heart."""

import hashlib
import json
import math

from ..config.groups.objective import ObjectiveSettings
from ..engine.world import World
from ..job import Job
from ..plan.previews import LEAST_HELD_OUT
from .batches import Batches
from .model import TrainingModel


class HeldOut:
    def __init__(self, job: Job, networks: TrainingModel, batches: Batches, world: World) -> None:
        self._networks, self._batches, self._world = networks, batches, world
        shown = sorted((example.view.key, example.prompt) for example in batches.held_out)
        objective = job.settings.model_dump(include=set(ObjectiveSettings.model_fields), exclude_defaults=True)
        measured = json.dumps([shown, objective], sort_keys=True)
        self.digest = hashlib.sha256(measured.encode()).hexdigest()[:16] if shown else None
        """Of what is measured: losses compare only where it is the same. None if no photo is held out."""

    def scores(self) -> dict[str, float]:
        """Collective."""
        if not (photos := len(self._batches.held_out)):
            return {}
        draws = math.ceil(LEAST_HELD_OUT / photos)
        total = self._networks.total_error(self._batches.held_out_probes(draws))
        return {"held_out_loss": sum(self._world.gather(total)) / (photos * draws)}
