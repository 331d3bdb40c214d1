"""What the quality benchmarks' figures rest on. The benchmarks themselves take minutes."""

import numpy as np
import pytest
from PIL import Image

from benchmarks import quality_world as world
from trainer.commands.quality.dataset import read_cases

LISTING = """Classes

subject_name,class
old_bear,stuffed animal
rex,dog
absent,dog

Prompts

Object Prompts

prompt_list = [
'a {0} {1} under a lamp'.format(unique_token, class_token),
'a dusty {0} {1}'.format(unique_token, class_token)
]

Live Subject Prompts

prompt_list = [
'a {0} {1} asleep'.format(unique_token, class_token)
]
"""


@pytest.mark.parametrize("change", [("", ""), (" ", "\xa0"), ("'", '"', 2)])
def test_each_subject_with_a_folder_gets_the_prompts_of_its_kind(tmp_path, change):
    (tmp_path / "prompts_and_classes.txt").write_text(LISTING.replace(*change), "utf-8-sig", newline="\r\n")
    for name in ("old_bear", "rex"):
        (tmp_path / name).mkdir()
    assert {case.photos.name: case.prompts for case in read_cases(tmp_path)} == {
        "old_bear": ["a sks stuffed animal under a lamp", "a dusty sks stuffed animal"],
        "rex": ["a sks dog asleep"],
    }


def test_the_judge_knows_scenes_through_noise_and_nothing_else():
    dice, scenes = np.random.default_rng(0), world.SCENES[::13]

    def noisy(pixels, deviation):
        return Image.fromarray(dice.normal(pixels, deviation).clip(0, 255).astype(np.uint8))

    found = world.recognise([noisy(scene.pixels(), 15) for scene in scenes])
    assert [scene[:3] for scene in found] == [scene[:3] for scene in scenes]
    subject = world.Scene(*world.SUBJECT, "at night", 0).pixels()
    assert world.recognise([noisy(subject, 80), noisy(subject[::-1], 0), noisy(0 * subject, 0)]) == [None] * 3


def test_the_miniature_asks_for_the_subject_only_in_places_that_its_photos_lack(tmp_path):
    [case] = read_cases(world.write_dataset(tmp_path))
    photos = world.recognise([Image.open(path) for path in case.photos.iterdir()])
    assert {scene[:2] for scene in photos} == {world.SUBJECT}
    assert len(case.prompts) == 4
    assert not any(scene.place in prompt for scene in photos for prompt in case.prompts)
