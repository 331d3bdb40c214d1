"""`sample` must guide as previews do, though the pipelines differ in how they are asked."""

import numpy as np
import pytest

from tests.families.kinds import FIRST_KINDS, least_references
from tests.families.stock import HEIGHT, WIDTH, family_of
from trainer.train.stock import StockSampler


@pytest.mark.parametrize("kind", FIRST_KINDS)
def test_guidance_changes_the_picture(miniature, kind):
    family = family_of(miniature(kind))
    sampler = StockSampler(family.model, None, family.settings)
    if references := least_references(family.spec):
        sampler.start_from(references["image"])
    weak, strong = (np.array(sampler.draw("sks", 0, (WIDTH, HEIGHT), 2, guidance)) for guidance in (1.0, 6.0))
    assert (weak != strong).any()
