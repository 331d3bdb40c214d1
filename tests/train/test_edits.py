import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from PIL import Image, ImageOps
from torch.testing import assert_close
from transformers import Qwen2VLImageProcessorPil

from tests.families.kinds import spec_of
from tests.families.stock import family_of
from tests.harness import job_for, master_weights, on_ranks, train
from tests.train.oracle import batches_of, stock_pipeline
from trainer import cli
from trainer.base.errors import BadInput
from trainer.base.seeds import derive_seed
from trainer.data import Dataset
from trainer.plan.workload import Workload
from trainer.report.usage import loading_code


@pytest.fixture
def pairs(tmp_path):
    """Wide photos, and references that are their negatives, with another ending."""
    rng = np.random.default_rng(0)
    for folder in ("after", "before"):
        (tmp_path / folder).mkdir()
    for name in "abc":
        photo = Image.fromarray(rng.integers(256, size=(8, 12, 3), dtype=np.uint8)).resize((96, 64))
        photo.save(tmp_path / f"after/{name}.png")
        ImageOps.invert(photo).save(tmp_path / f"before/{name}.bmp")
    return {"instance_data_dir": str(tmp_path / "after"), "reference_data_dir": [str(tmp_path / "before")]}


def test_a_pair_is_cropped_and_mirrored_alike(settings, pairs):
    job = job_for(**settings("flux_kontext", random_flip=True, resolution=64, **pairs))
    views = [example.view for (example,) in Dataset(job.subjects, job.settings, 8).batch(0, 30)]
    assert len({(view.left, view.flip) for view in views}) > 5
    for view in views:
        assert [ImageOps.invert(picture) for picture in view.references()] == [view.pixels()]


def test_each_photo_without_one_fitting_partner_is_named(settings, pairs, tmp_path):
    (tmp_path / "before/a.bmp").unlink()
    Image.new("RGB", (64, 64)).save(tmp_path / "before/b.bmp")
    shutil.copy(tmp_path / "after/c.png", tmp_path / "after/d.png")
    for ending in ("jpg", "webp"):
        Image.new("RGB", (96, 64)).save(tmp_path / f"before/d.{ending}")
    with pytest.raises(BadInput) as refusal:
        job_for(**settings("flux_kontext", **pairs))
    for problem in ("a.png has no reference", "b.bmp is 64x64, but its photo is 96x64", "d.png could be paired"):
        assert problem in str(refusal.value)
    (subject,) = job_for(**settings("flux_kontext", skip_bad_photos=True, **pairs)).subjects
    assert [(photo.path.name, photo.references[0].path.name) for photo in subject.photos] == [("c.png", "c.bmp")]


def test_what_cannot_be_an_edit_is_refused(settings, pairs):
    prior = {"with_prior_preservation": True, "class_prompt": "a toy", "class_data_dir": "class"}
    for family, changes, cause in [
        ("flux", {}, "cannot edit pictures"),
        ("flux_kontext", {"reference_data_dir": pairs["reference_data_dir"] * 2}, "at most 1"),
        ("flux_kontext", {"reference_data_dir": [pairs["instance_data_dir"]]}, "photos' own folder"),
        ("flux_kontext", {"validation_image": ["a.png", "b.png"]}, "one --validation_image for each"),
        ("flux_kontext", {"validation_image": ["lost.png"]}, "no picture at lost.png"),
        ("qwen-edit", {"reference_data_dir": []}, "only edits pictures"),
        ("qwen-edit", {"sample_batch_size": 2}, "one picture at a time"),
        ("flux_kontext", prior, "class images have no references"),
    ]:
        with pytest.raises((BadInput, ValueError), match=cause):
            job_for(**settings(family, **pairs | changes))


def test_the_planner_counts_a_reference_as_it_does_as_many_more_pixels(settings, pairs):
    edit = job_for(**settings("flux_kontext", **pairs))
    wide = job_for(**settings("flux_kontext", aspect_ratio_buckets="32,64"))
    assert Workload.of_job(edit).activations == Workload.of_job(wide).activations


@pytest.mark.parametrize("kind", ["qwen-edit", "qwen-edit-first"])
def test_the_planner_counts_the_tokens_of_a_reference_that_is_scaled(miniature, monkeypatch, kind):
    """At the sizes that the pipelines really scale to, which other tests shrink."""
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", 1024**2)
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "CONDITION_IMAGE_SIZE", 384**2)
    family, reference = family_of(miniature(kind)), Image.new("RGB", (512, 512))
    seen = Qwen2VLImageProcessorPil(max_pixels=2**24)(family.as_seen(reference)).image_grid_thw.prod() // 4
    pixels, text = family.spec.with_references(512**2, 100, 1)
    assert pixels == 512**2 + math.prod(family.fit_reference(reference).size)
    assert text - 100 == pytest.approx(seen, rel=0.05)


@pytest.mark.parametrize("kind", ["qwen-edit"])
def test_a_smaller_result_leaves_a_scaled_reference_as_large(settings, pairs, kind):
    small, large = (job_for(**settings(kind, resolution=side, **pairs)) for side in (32, 64))
    assert Workload.of_job(small).tokens + (64**2 - 32**2) / 8**2 == Workload.of_job(large).tokens > 1024**2 / 8**2


@pytest.mark.parametrize("kind", ["flux_kontext", "flux2-dev", "qwen-edit", "flux3"])
def test_an_edit_resumes_exactly_and_notices_a_changed_reference(settings, pairs, tmp_path, kind):
    job = settings(kind, rank=4, random_flip=True, **pairs)
    whole = master_weights(train(**job))
    stopped = job | {"output_dir": str(tmp_path / "stopped")}
    train(stop_at=1, **stopped)
    assert_close(master_weights(train(**stopped)), whole, rtol=0, atol=0)

    for name in "abc":
        Image.new("RGB", (96, 64), "red").save(tmp_path / f"before/{name}.bmp")
    with pytest.raises(BadInput, match="other photos"):
        train(**job)
    other = master_weights(train(**job | {"output_dir": str(tmp_path / "other")}))  # with the same cache
    assert any(not torch.equal(other[name], whole[name]) for name in whole)


@pytest.mark.parametrize("kind", ["flux_kontext", "flux2", "qwen-edit", "qwen-edit-first", "flux3", "flux3-distilled"])
def test_previews_and_sample_are_the_stock_pipelines_edit(settings, pairs, tmp_path, kind):
    unseen = tmp_path / "unseen.png"
    Image.open(tmp_path / "after/a.png").crop((0, 0, 64, 64)).save(unseen)
    previews = {"validation_prompt": ["invert"], "num_validation_images": 1, "validation_image": [str(unseen)]}
    job = settings(kind, rank=4, resolution=64, max_sequence_length=16, seed=0, **pairs, **previews)
    output = train(2, zero_stage=3, validation_guidance_scale=1.0, **job)

    pipeline = stock_pipeline(job["pretrained_model_name_or_path"])
    pipeline.load_lora_weights(output, weight_name="pytorch_lora_weights.safetensors")
    expected = pipeline(
        prompt="invert",
        image=Image.open(unseen),
        generator=torch.Generator().manual_seed(derive_seed(0, "preview", 0)),
        **{"num_inference_steps": 2, "max_sequence_length": 16},
        **spec_of(kind).size_arguments(64, 64) | spec_of(kind).guidance_arguments(1.0),
    ).images[0]
    command = ["sample", str(output), "--prompt", "invert", "--num_images", "1", "--dest", str(tmp_path / "drawn")]
    command += ["--work_dir", str(tmp_path)]
    assert cli.main(command) == 2
    assert cli.main([*command, "--reference", str(unseen)]) == 0
    (drawn,) = (tmp_path / "drawn").glob("*.png")
    for file in (drawn, max(Path(output, "samples").rglob("*.png"))):
        assert np.abs(np.asarray(Image.open(file), int) - np.asarray(expected, int)).max() <= 1, file
    assert (output / "report.html").read_text().count('alt="Reference 1"') == 3 + 1


def prompts_as_trained(job):
    batches = batches_of(job)
    return [batches.at(step)[0].tensors["text/states"] for step in range(job.settings.max_train_steps)]


@pytest.mark.parametrize("kind", ["qwen-edit"])
@torch.no_grad()
def test_a_text_encoder_that_sees_references_sees_each_photos_own(settings, miniature, pairs, kind):
    job = job_for(
        **settings(kind, resolution=64, center_crop=True, random_flip=True, max_train_steps=9, seed=0, **pairs)
    )
    views = [example.view for (example,) in Dataset(job.subjects, job.settings, 8).batch(0, 9)]
    assert len({(view.photo, view.flip) for view in views}) > 3
    pipeline = stock_pipeline(miniature(kind))
    expected = [pipeline.encode_prompt(job.settings.instance_prompt, view.references())[0] for view in views]
    assert_close(on_ranks(1, prompts_as_trained, job), [expected])


@pytest.mark.parametrize(
    ("kind", "given"), [("qwen-edit", "image=[load_image("), ("qwen-edit-first", "image=load_image(")]
)
def test_the_cards_code_passes_references_as_the_pipeline_needs_them(settings, pairs, kind, given):
    assert given in loading_code(job_for(**settings(kind, **pairs)), "result")
