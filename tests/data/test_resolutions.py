"""Training at several sizes."""

import json
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from tests.data.test_dataset import SHAPES, instances, job, photos
from tests.harness import job_for, master_weights, train
from trainer.base.errors import BadInput
from trainer.data import Dataset, Subject
from trainer.parsing import load_settings
from trainer.state.identity import recipe_changes

SIDES = (512, 768, 1024)
REQUIRED = ["--pretrained_model_name_or_path=m", "--instance_data_dir=p", "--output_dir=o"]


def side_of(view):
    (side,) = (side for side in SIDES if 0.9 < view.size[0] * view.size[1] / side**2 < 1.1)
    return side


@examples(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.lists(st.sampled_from(SHAPES), min_size=1, max_size=8), st.integers(1, 6), st.booleans())
def test_each_photo_and_class_image_is_shown_equally_often_at_each_size(shapes, count, buckets):
    subject = Subject(prompt="sks", photos=photos(shapes), class_prompt="dog", class_photos=photos(SHAPES, "class"))
    settings = job(resolution=SIDES, use_aspect_ratio_buckets=buckets)
    dataset = Dataset([subject], settings, 16)
    steps = 5 * 3 * -(-len(shapes) // count)
    shown, turns = Counter(), Counter(dict.fromkeys(SIDES, 0))
    for step in range(steps):
        batch = dataset.batch(step * count, count)
        views = [example.view for sample in batch for example in sample]
        (size,) = {view.size for view in views}
        assert size in dataset.sizes
        shown.update((view.photo, side_of(view)) for view in views)
        turns[side_of(views[0])] += 1
        assert max(turns.values()) - min(turns.values()) <= 2
    for photo in (*subject.photos, *subject.class_photos):
        assert shown[photo, 512] == shown[photo, 768] == shown[photo, 1024] > 0
    assert Dataset([subject], settings, 16).batch((steps - 1) * count, count) == batch


def test_the_shapes_are_those_of_a_run_at_each_size():
    subjects = [Subject(prompt="sks", photos=photos(SHAPES))]

    def sizes(resolution):
        return Dataset(subjects, job(resolution=resolution, use_aspect_ratio_buckets=True), 16).sizes

    mixed = Dataset(subjects, job(resolution=SIDES, use_aspect_ratio_buckets=True), 16)
    assert mixed.sizes == sorted(size for side in SIDES for size in sizes(side))
    assert {example.view.size for example in instances(mixed, 15)} == set(mixed.sizes)
    listed = job(resolution=(512, 1024), aspect_ratio_buckets="768,1344")
    assert Dataset(subjects, listed, 16).sizes == [(672, 384), (1344, 768)]


def test_every_way_of_writing_the_sizes_is_the_same(tmp_path):
    (tmp_path / "job.yaml").write_text("resolution: [768, 1024, 512]")
    file = f"--config={tmp_path / 'job.yaml'}"
    for flags in (
        [file],
        ["--resolution=512,768,1024"],
        ["--resolution=1024, 512, 768, 512"],
        ["--resolution=1024", "--smaller_resolutions=768", "--smaller_resolutions=512"],
    ):
        settings = load_settings(REQUIRED + flags).replace(seed=1)
        assert (settings.resolution, settings.smaller_resolutions) == (1024, (512, 768))
    assert load_settings([*REQUIRED, file, "--resolution=640"]).resolutions == (640,)
    assert load_settings([*REQUIRED, "--resolution=512,768"]).resolutions == (512, 768)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--resolution=1,280", "--resolution is '1,280'"),
        ("--resolution=512,big,1024", "--resolution is '512,big,1024'"),
        ("--resolution=512,0,1024", "--resolution is '512,0,1024'"),
        ("--resolution=512,768,1024 --smaller_resolutions=256", "Keep one list"),
        ("--resolution=512 --smaller_resolutions=768", "larger than each"),
        ("--smaller_resolutions=256", "needs a --resolution"),
    ],
)
def test_what_is_no_list_of_sizes_is_refused(flags, message):
    with pytest.raises(BadInput, match=message):
        load_settings(REQUIRED + flags.split())


def test_each_size_must_suit_the_model_and_is_part_of_the_recipe(settings):
    with pytest.raises(BadInput, match=r"divide by \d+\. Try 16, not 17"):
        job_for(**settings(resolution=(17, 32)))
    stored = json.loads(job_for(**settings(resolution=32)).settings.model_dump_json(exclude={"smaller_resolutions"}))
    assert not recipe_changes(stored, job_for(**settings(resolution=32)))
    assert list(recipe_changes(stored, job_for(**settings(resolution=(16, 32))))) == ["smaller_resolutions"]


@pytest.mark.families
def test_a_resume_is_exact_and_two_ranks_equal_one(settings):
    def run(name, resolution=(16, 24, 32)):
        recipe = {"global_batch_size": 2, "max_train_steps": 4, "learning_rate": 1e-2, "adam_epsilon": 1e-4}
        return settings(name=name, rank=4, resolution=resolution, use_aspect_ratio_buckets=True, **recipe)

    whole = master_weights(train(**run("whole")))
    train(stop_at=2, **run("resumed"))
    torch.testing.assert_close(master_weights(train(**run("resumed"))), whole, rtol=0, atol=0)
    torch.testing.assert_close(master_weights(train(2, **run("shared"))), whole, rtol=0, atol=1e-5)
    single = master_weights(train(**run("single", 32)))
    assert max((single[name] - whole[name]).abs().max() for name in whole) > 1e-3
