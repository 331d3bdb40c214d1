"""A world small enough to pretrain on in minutes, and exact enough to judge without a model.

A toy has a body and a head, each in one of six colours, and stands in one of six places. Prompts may name the place
and the body's colour, and never the head's. One toy, the subject, is kept out of pretraining.
"""

import random
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
from PIL import Image
from transformers import T5Tokenizer

from trainer.base.console import progress
from trainer.families.flux.demo import pixel_flux

SIDE, TOKENS = 12, 8
COLOURS = {
    "red": (225, 35, 35),
    "yellow": (245, 225, 30),
    "green": (30, 210, 60),
    "blue": (35, 70, 235),
    "pink": (240, 90, 225),
    "cyan": (40, 225, 230),
}
PLACES = {  # sky, ground
    "on a table": ((150, 150, 150), (110, 70, 35)),
    "on a rug": ((215, 195, 165), (125, 35, 70)),
    "in the snow": ((195, 215, 240), (250, 250, 250)),
    "in the jungle": ((20, 85, 45), (75, 125, 30)),
    "on the beach": ((105, 175, 245), (230, 195, 125)),
    "at night": ((12, 12, 45), (55, 55, 80)),
}
OFFSETS = (-1, 0, 1)
SUBJECT = ("blue", "yellow")
PHOTOGRAPHED = ("on a table", "on a rug")
TOLERANCE = 30  # of 255: the root mean square error up to which a picture counts as a scene of this world


class Scene(NamedTuple):
    body: str
    head: str
    place: str
    offset: int

    def pixels(self) -> np.ndarray:
        picture = np.empty((SIDE, SIDE, 3), np.uint8)
        picture[:8], picture[8:] = PLACES[self.place]
        picture[5:11, 2 + self.offset : 10 + self.offset] = COLOURS[self.body]
        picture[1:5, 3 + self.offset : 9 + self.offset] = COLOURS[self.head]
        return picture


SCENES = [Scene(body, head, place, x) for body in COLOURS for head in COLOURS for place in PLACES for x in OFFSETS]


def recognise(pictures: list[Image.Image]) -> list[Scene | None]:
    """The scene that each picture shows, or None for one that is unlike any. Where the toy stands is not judged."""
    known = np.stack([scene.pixels() for scene in SCENES]).astype(float)
    offsets = known.reshape(-1, len(OFFSETS), SIDE, SIDE, 3)
    steady = np.ptp(offsets, axis=1).max((0, 3)) == 0
    errors = [np.sqrt(((known - np.asarray(picture))[:, steady] ** 2).mean((1, 2))) for picture in pictures]
    return [SCENES[error.argmin()] if error.min() < TOLERANCE else None for error in errors]


def write_dataset(folder: Path) -> Path:
    """Five photos of the subject, and prompts for the places that they lack, laid out as the paper's data set is."""
    (folder / "toy").mkdir(parents=True, exist_ok=True)
    photos = [scene for scene in SCENES if scene[:2] == SUBJECT and scene.place in PHOTOGRAPHED][:5]
    for number, scene in enumerate(photos):
        Image.fromarray(scene.pixels()).save(folder / "toy" / f"{number}.png")
    prompts = (f"'a {{0}} {{1}} {place}'.format(token, noun)" for place in PLACES if place not in PHOTOGRAPHED)
    (folder / "prompts_and_classes.txt").write_text("\n".join(["toy,toy", "Prompts", *prompts]))
    return folder


def pretrain(folder: Path, steps: int, batch_size: int = 32) -> None:
    """Plain rectified flow, written here so that the base model owes nothing to either trainer under test."""
    torch.manual_seed(0)
    pipeline, dice = _untrained(), random.Random(0)
    scenes = [scene for scene in SCENES if scene[:2] != SUBJECT]
    pixels = torch.from_numpy(np.stack([scene.pixels() for scene in scenes])).permute(0, 3, 1, 2) / 127.5 - 1
    latents = pipeline._pack_latents(pixels * pipeline.vae.config.scaling_factor, len(scenes), 3, SIDE, SIDE)
    image_ids = pipeline._prepare_latent_image_ids(1, SIDE // 2, SIDE // 2, "cpu", torch.float32)
    prompts = {text: row for row, text in enumerate(sorted({text for scene in scenes for text in _captions(scene)}))}
    with torch.no_grad():
        words, pooled, text_ids = pipeline.encode_prompt(list(prompts), None, max_sequence_length=TOKENS)

    flux = pipeline.transformer
    optimizer = torch.optim.AdamW(flux.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, steps, pct_start=0.1, cycle_momentum=False)
    with progress("Pretraining", steps) as meter:
        for _ in range(steps):
            chosen = dice.choices(range(len(scenes)), k=batch_size)
            rows = [prompts[dice.choice(_captions(scenes[index]))] for index in chosen]
            clean, noise = latents[chosen], torch.randn_like(latents[chosen])
            sigma = torch.rand(batch_size) ** 0.5  # which toy, and where, is decided at high noise
            noisy = torch.lerp(clean, noise, sigma[:, None, None])
            velocity = flux(noisy, words[rows], pooled[rows], sigma, image_ids, text_ids).sample
            loss = (velocity - (noise - clean)).square().mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(flux.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            meter.advance(loss=loss.item())
    pipeline.save_pretrained(folder)


def _captions(scene: Scene) -> list[str]:
    return [f"a {colour}toy{place}" for colour in ("", f"{scene.body} ") for place in ("", *[f" {scene.place}"] * 3)]


def _untrained() -> Any:
    components = pixel_flux()
    words = sorted({"a", "toy", "sks", *COLOURS, *" ".join(PLACES).split()})
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((f"▁{word}", -1.0) for word in words)]
    components["tokenizer_2"] = T5Tokenizer(vocab=vocabulary, extra_ids=0, model_max_length=TOKENS)
    components["text_encoder_2"].eval()
    # A random CLIP would only blur the prompt, so its pooled vector is zero and T5's words say everything.
    torch.nn.init.zeros_(dict(components["text_encoder"].named_parameters())["final_layer_norm.weight"])
    return diffusers.FluxPipeline(**components)
