"""kohya's folders, and what becomes of a caption on its way to the model."""

from collections import Counter

import pytest

from tests.data.pictures import picture, save
from tests.harness import job_for
from trainer.base.errors import BadInput
from trainer.config import Settings
from trainer.data import Dataset, epoch_length, prompts, trigger_phrase


def job(**changes):
    return Settings(pretrained_model_name_or_path="m", instance_data_dir="p", output_dir="o", resolution=16, **changes)


def shown(subjects, samples, **changes):
    """The photos' examples, and the class images' if there are any."""
    dataset = Dataset(subjects, job(**changes), 8)
    return list(zip(*(dataset.batch(index, 1)[0] for index in range(samples)), strict=True))


def tally(examples):
    return Counter((example.view.photo.path.stem, example.prompt) for example in examples)


@pytest.fixture
def fill(tmp_path):
    def fill(files):
        for seed, (name, caption) in enumerate(files.items()):
            path = save(tmp_path / f"{name}.png", picture(seed))
            if caption:
                path.with_suffix(".txt").write_text(caption)

    return fill


def test_folders_give_repeats_and_prompts_as_their_twin_in_subjects_does(fill, gather, folder, caplog):
    fill({"photos/2_zwx_pot/c": "", "photos/6_sks dog/a": "", "photos/6_sks dog/b": "wet", "photos/old/d": ""})
    subjects = gather(instance_data_dir=None, instance_prompt=None, train_data_dir=str(folder))
    assert "Skipped old (not a folder with repeats" in caplog.text
    assert epoch_length(subjects, job()) == 14
    assert tally(shown(subjects, 14)[0]) == {("a", "sks dog"): 6, ("b", "wet"): 6, ("c", "zwx_pot"): 2}
    entries = [
        {"instance_data_dir": str(folder / "2_zwx_pot"), "instance_prompt": "zwx_pot", "repeats": 2},
        {"instance_data_dir": str(folder / "6_sks dog"), "instance_prompt": "sks dog", "repeats": 6},
    ]
    assert gather(instance_data_dir=None, subjects=entries) == subjects


def test_instance_data_dir_only_warns(fill, gather, folder, caplog):
    fill({"photos/2024_trip/a": "", "photos/01_beach/b": ""})
    gather()
    assert caplog.messages == []
    with pytest.raises(BadInput, match="holds no folder with a name such as"):
        gather(instance_data_dir=None, train_data_dir=str(folder / "01_beach"))
    fill({"photos/10_zwx dog/c": ""})
    assert tally(shown(gather(), 3)[0]) == {(name, "sks"): 1 for name in "abc"}
    assert '"10_zwx dog" is named as for kohya' in caplog.text
    fill({"photos/20240101_trip/d": ""})
    with pytest.raises(BadInput, match="20,240,101 repeats"):
        gather(instance_data_dir=None, train_data_dir=str(folder))


def test_regularisation_folders_are_class_images(fill, gather, tmp_path):
    fill({"photos/a": "", "reg/1_dog/x": "", "reg/1_dog/y": "a pug", "reg/2_cat/z": ""})
    subjects = gather(reg_data_dir=str(tmp_path / "reg"))
    assert tally(shown(subjects, 8)[1]) == {("x", "dog"): 2, ("y", "a pug"): 2, ("z", "cat"): 4}
    assert set(prompts(subjects, job())) == {"sks", "dog", "a pug", "cat"}
    with pytest.raises(BadInput, match=r"no caption for 1 class image .*x\.png"):
        gather(reg_data_dir=str(tmp_path / "reg/1_dog"))


def test_captions_of_class_images_are_mentioned_or_used(fill, gather, tmp_path, caplog):
    fill({"photos/a": "", "class/x": "", "class/y": "a pug"})
    prior = {"with_prior_preservation": True, "class_prompt": "dog", "class_data_dir": str(tmp_path / "class")}
    assert tally(shown(gather(**prior, class_captions=True), 2)[1]) == {("x", "dog"): 1, ("y", "a pug"): 1}
    assert caplog.messages == []
    assert tally(shown(gather(**prior), 2)[1]) == {("x", "dog"): 1, ("y", "dog"): 1}
    assert "--class_captions" in caplog.text


def test_shuffled_captions_are_few_cached_and_decided_by_seed_and_sample(fill, gather):
    fill({"photos/a": "sks, dog,a, b,c , d, e,"})
    subjects, shuffle = gather(), {"shuffle_caption": True, "keep_tokens": 2}
    seen = [example.prompt for example in shown(subjects, 200, **shuffle)[0]]
    assert set(seen) == set(prompts(subjects, job(**shuffle))) and 4 < len(set(seen)) <= 8
    for parts in (prompt.split(", ") for prompt in seen):
        assert (parts[:2], sorted(parts[2:])) == (["sks", "dog"], list("abcde"))
    assert [photo.prompt for (photo,) in Dataset(subjects, job(**shuffle), 8).batch(150, 50)] == seen[150:]
    assert set(prompts(subjects, job(**shuffle, seed=1))) != set(seen)


@pytest.mark.parametrize(
    ("prompt", "prefix", "caption", "trained", "advertised"),
    [
        ("sks dog", None, "[Trigger] asleep", "sks dog asleep", "sks dog"),
        ("sks dog", "[trigger],", "on a sofa", "sks dog, on a sofa", "sks dog"),
        (None, "sks dog,", "a sks dog, wet", "a sks dog, wet", "sks dog"),
        (None, "sks", "asks [trigger]", "asks sks", "sks"),
        (None, "sks", "asks", "sks asks", "sks"),
        ("a photo of sks dog", None, "sks dog, wet", "sks dog, wet", "sks dog, wet"),
        ("sks dog", None, "a dog asleep", "a dog asleep", "a dog asleep"),
    ],
)
def test_the_trigger(fill, gather, caplog, prompt, prefix, caption, trained, advertised):
    fill({"photos/a": caption})
    (subject,) = gather(instance_prompt=prompt, caption_prefix=prefix)
    assert prompts([subject], job()) == [trained]
    assert trigger_phrase(subject, job(caption_prefix=prefix)) == advertised
    assert ('has "sks"' in caplog.text) == ("sks" not in trained)


def test_a_placeholder_that_stands_for_nothing_is_refused(fill, gather):
    fill({"photos/a": "[trigger] asleep"})
    with pytest.raises(BadInput, match=r"what \[trigger\] stands for"):
        gather(instance_prompt=None)


@pytest.mark.parametrize("name", ["validation_prompt", "export_prompt"])
def test_the_placeholder_in_a_prompt_that_is_drawn(fill, settings, tmp_path, name):
    chosen = settings("sd", instance_prompt="zwx cat", **{name: ["[Trigger] asleep", "a cat"]})
    assert getattr(job_for(**chosen).settings, name) == ("zwx cat asleep", "a cat")
    fill({"img/2_sks dog/a": None})
    chosen |= {"instance_data_dir": None, "train_data_dir": str(tmp_path / "img")}
    assert getattr(job_for(**chosen).settings, name) == ("sks dog asleep", "a cat")
    fill({"img/2_zwx teapot/a": None})
    with pytest.raises(BadInput, match=f"--{name} has .* no single instance prompt"):
        job_for(**chosen)


def test_class_images_cannot_have_the_placeholder(fill, gather, tmp_path):
    fill({"photos/a": None, "class/b": "[trigger] asleep"})
    where = str(tmp_path / "class")
    for culprit, chosen in [
        (r"b\.png", {"class_data_dir": where, "class_captions": True}),
        (r"b\.png", {"reg_data_dir": where}),
        ("--class_prompt", {"class_data_dir": where, "class_prompt": "a [trigger]"}),
    ]:
        with pytest.raises(BadInput, match=rf"{culprit} has \[trigger\]"):
            gather(**{"with_prior_preservation": True, "class_prompt": "dog"} | chosen)


def test_caption_settings_are_named_where_there_are_no_captions(fill, settings, tmp_path, caplog):
    chosen = {"shuffle_caption": True, "caption_extension": ".txt", "caption_prefix": "[trigger],"}
    fill({"bare/a": None, "captioned/a": "wet, asleep"})

    def named(folder, **changes):
        caplog.clear()
        job_for(**settings("sd", instance_data_dir=str(tmp_path / folder), **chosen | changes))
        return {name for name in chosen if f"--{name}" in caplog.text}

    assert named("bare") == set(chosen)
    assert named("bare", caption_prefix="watercolour,") == {"shuffle_caption", "caption_extension"}
    assert not named("captioned")
