"""The pictures that a run is asked for once it is exported, and their ranking by likeness to the subject."""

import hashlib
import io
import json
import logging
import math

from PIL.Image import Image

from ..base.console import progress
from ..base.seeds import derive_seed
from ..base.slugs import slug
from ..base.storage.folder import replace_file
from ..base.threads import one_behind
from ..engine.world import World
from ..job import Job
from ..report.scoring.scorer import Scorer
from ..state.identity import RECIPE, photos_digest
from ..state.output import Output
from ..state.ranking import PICTURES, RANKING, Picture, Ranking
from .sampling import Request, Sampler

log = logging.getLogger(__name__)

DECIDING = {*RECIPE, "resume_from_checkpoint", "num_inference_steps", "validation_guidance_scale", "validation_image"}


def draw_pictures(job: Job, world: World, sampler: Sampler, output: Output) -> None:
    """Those that the output lacks. Collective."""
    wanted = _wanted(job)
    missing = world.on_leader(lambda: [name for name in wanted if not output.retrieve(name)])

    def keep(done: int, everyones: list[dict[int, Image]]) -> None:
        for index, image in (each for made in everyones for each in made.items()) if world.is_leader else ():
            image.save(content := io.BytesIO(), "PNG", compress_level=1)
            replace_file(output.folder / missing[index], content.getvalue())
            output.publish(missing[index])
        meter.advance(done)

    rounds = sampler.rounds([wanted[name] for name in missing])
    with progress("Pictures", len(wanted), done=len(wanted) - len(missing), unit="image") as meter:
        one_behind(keep, ((done, world.gather(mine)) for done, mine in rounds))
    if world.is_leader:
        _rank(job, wanted, output)


def _wanted(job: Job) -> dict[str, Request]:
    """A name follows from all that decides the picture. So one that exists is right, and none replaces another."""
    settings = job.settings
    training = settings.model_dump(mode="json", include=DECIDING), photos_digest(job)
    wanted = {}
    for prompt in settings.export_prompt:
        digest = hashlib.sha256(json.dumps([prompt, training], sort_keys=True).encode()).hexdigest()[:8]
        for index in range(settings.export_num_images):
            wanted[f"{PICTURES}{slug(prompt)}-{digest}-{index}.png"] = (
                prompt,
                derive_seed(settings.seed, "picture", index),
            )
    return wanted


def _rank(job: Job, wanted: dict[str, Request], output: Output) -> None:
    scorer = Scorer.load(job.settings, job.subjects, job.cache_dir)
    pictures = [
        Picture(file=name, prompt=prompt, seed=seed, scores=scorer.score({prompt: [output.folder / name]}))
        for name, (prompt, seed) in wanted.items()
    ]
    pictures.sort(key=lambda picture: picture.scores.get("subject_fidelity", -math.inf), reverse=True)
    replace_file(output.folder / RANKING, Ranking(pictures=pictures).model_dump_json(indent=2).encode())
    output.publish(RANKING)
    log.info("%d pictures are in %s, and %s ranks them.", len(pictures), output.store.url(PICTURES), RANKING)
