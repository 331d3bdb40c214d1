"""The order of samples, their crops and their prompts."""

from collections import Counter
from pathlib import Path

from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from tests.data.pictures import distance, picture, save
from trainer.config import Settings
from trainer.data import Dataset, Photo, Subject, View, describe, epoch_length, prompts

SHAPES = [(400, 400), (400, 300), (300, 400), (1600, 900), (100, 900)]


def job(**changes):
    return Settings(pretrained_model_name_or_path="m", instance_data_dir="p", output_dir="o", **changes)


def photos(shapes, label="photo", captioned=False):
    names = [f"{label} {number}" for number in range(len(shapes))]
    return tuple(
        Photo(path=Path(name), digest=name, width=width, height=height, caption=name if captioned else None)
        for name, (width, height) in zip(names, shapes, strict=True)
    )


def instances(dataset, steps, count=1):
    return [sample[0] for step in range(steps) for sample in dataset.batch(step * count, count)]


@examples(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.sampled_from(SHAPES), min_size=1, max_size=14), st.integers(1, 9), st.booleans(), st.integers(0, 9))
def test_each_epoch_shows_every_photo_once_in_batches_of_one_size(shapes, count, buckets, seed):
    subject = Subject(prompt="sks", photos=photos(shapes, captioned=True), class_prompt="dog")
    subject = subject.model_copy(update={"class_photos": photos(SHAPES[:3], "class")})
    settings = job(use_aspect_ratio_buckets=buckets, seed=seed, random_flip=True)
    dataset = Dataset([subject], settings, 16)
    batches = [dataset.batch(step * count, count) for step in range(3 * len(shapes))]
    for batch in batches:
        ((width, height),) = {example.view.size for sample in batch for example in sample}
        assert width % 16 == height % 16 == 0 and 0.93 < width * height / 512**2 < 1.07
    samples = [sample for batch in batches for sample in batch]
    assert all(photo.prompt == photo.view.photo.digest and prior.prompt == "dog" for photo, prior in samples)
    for role, pool in enumerate((subject.photos, subject.class_photos)):
        for start in range(0, len(samples), len(pool)):
            assert {sample[role].view.photo for sample in samples[start : start + len(pool)]} == set(pool)
    restarted = Dataset([subject], settings, 16)
    assert restarted.batch((len(batches) - 1) * count, count) == batches[-1]


def test_without_buckets_a_sample_does_not_depend_on_the_batch():
    dataset = Dataset([Subject(prompt="sks", photos=photos(SHAPES))], job(random_flip=True, caption_dropout=0.5), 8)
    assert instances(dataset, 64) == instances(dataset, 1, 64) == instances(dataset, 16, 4)


def test_the_seed_and_the_epoch_change_the_order():
    subject = Subject(prompt="sks", photos=photos(SHAPES * 2))
    first, other = ([e.view.photo for e in instances(Dataset([subject], job(seed=seed), 8), 20)] for seed in (0, 1))
    assert first != other and first[:10] != first[10:]


def test_buckets_keep_each_photos_shape_wherever_whole_batches_allow():
    subject = Subject(prompt="sks", photos=photos([(400, 300)] * 8 + [(300, 400)] * 4 + [(400, 400)] * 4))
    dataset = Dataset([subject], job(use_aspect_ratio_buckets=True, resolution=1024), 16)
    seen = {((e.view.photo.width, e.view.photo.height), e.view.size) for e in instances(dataset, 20, 4)}
    assert seen == {((400, 300), (1184, 880)), ((300, 400), (880, 1184)), ((400, 400), (1024, 1024))}
    assert Dataset([subject], job(aspect_ratio_buckets="64, 96; 96,64"), 16).batch(0, 1)[0][0].view.size[0] in (64, 96)
    assert Dataset([subject], job(aspect_ratio_buckets="64,96"), 16).sizes == [(96, 64)]


def test_crops_and_flips_come_from_a_bounded_set():
    subject = Subject(prompt="sks", photos=photos([(1024, 512)]))
    views = {example.view for example in instances(Dataset([subject], job(random_flip=True), 8), 400)}
    assert {(view.left, view.top, view.flip) for view in views} == {
        (left, 0, flip) for left in range(0, 513, 64) for flip in (False, True)
    }
    assert len({view.key for view in views}) == 18
    (centred,) = {example.view for example in instances(Dataset([subject], job(center_crop=True), 8), 20)}
    assert centred.geometry == (512, 1024, 0, 256, 512, 512)


def test_a_view_is_the_photo_scaled_and_then_cropped(folder):
    photo = picture(size=(96, 64))
    view = View.at(0.25, describe(save(folder / "a.png", photo)), (32, 32))
    assert distance(view.pixels(), photo.resize((48, 32), resample=1).crop((4, 0, 36, 32))) < 0.1


def test_caption_dropout():
    subjects, settings = [Subject(prompt="sks", photos=photos(SHAPES))], job(caption_dropout=0.2)
    seen = Counter(example.prompt for example in instances(Dataset(subjects, settings, 8), 1000))
    assert 160 < seen[""] < 240
    assert prompts(subjects, settings) == ["sks", ""] and prompts(subjects, job()) == ["sks"]


def test_each_subject_keeps_its_own_prompt_class_and_weight():
    subjects = [
        Subject(
            prompt=name,
            weight=weight,
            photos=photos(SHAPES[:weight], name),
            class_prompt=f"any {name}",
            class_dir=name,
            class_photos=photos(SHAPES, f"any {name}"),
        )
        for name, weight in (("dog", 2), ("pot", 3))
    ]
    for photo, prior in Dataset(subjects, job(), 8).batch(0, 20):
        assert photo.view.photo.digest.startswith(photo.prompt) and prior.view.photo.digest.startswith(prior.prompt)
        assert prior.prompt == f"any {photo.prompt}"
        assert photo.weight == prior.weight == {"dog": 2, "pot": 3}[photo.prompt]
    assert epoch_length(subjects, job(num_class_images=5)) == 10
    assert epoch_length(subjects, job(num_class_images=5, repeats=4)) == 20
