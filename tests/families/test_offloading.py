"""`sample` leaves a model that is too large for the GPU to the pipeline's own offloading, which not all can do."""

import accelerate
import numpy as np
import pytest
from diffusers.hooks.group_offloading import _is_group_offload_enabled

from tests.families.kinds import FIRST_KINDS, least_references
from tests.families.stock import HEIGHT, WIDTH, family_of
from tests.models.stock import add_lora, exported, pipeline, usual_layers
from trainer.models.layout import LORA_FILE
from trainer.train.stock import StockSampler


@pytest.mark.families
@pytest.mark.parametrize("kind", FIRST_KINDS)
def test_a_layer_at_a_time_draws_the_same_picture(miniature, tmp_path, monkeypatch, kind):
    offload = accelerate.cpu_offload  # the pipeline asks it for "cpu:0", a device that no tensor is ever on
    monkeypatch.setattr(accelerate, "cpu_offload", lambda model, _, **options: offload(model, "cpu", **options))
    family = family_of(miniature(kind))
    exported(miniature(kind), add_lora(pipeline(miniature(kind)), usual_layers(family.model)), tmp_path / "out", rank=4)
    whole, offloaded = (StockSampler(family.model, tmp_path / "out" / LORA_FILE, family.settings) for _ in range(2))
    offloaded._pipeline.enable_sequential_cpu_offload(device="cpu")
    pictures = []
    for sampler in (whole, offloaded):
        sampler.scale_lora(0.5)
        if references := least_references(family.spec):
            sampler.start_from(references["image"])
        pictures.append(np.array(sampler.draw("sks", 0, (WIDTH, HEIGHT), 2, 4.0)))
    denoiser = getattr(offloaded._pipeline, family.model.denoiser)
    assert all(each.is_meta for each in denoiser.parameters()) or _is_group_offload_enabled(denoiser)  # if modular
    assert np.array_equal(*pictures)
