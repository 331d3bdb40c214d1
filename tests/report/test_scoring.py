import itertools
import json
import re
import shutil
import socket
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from PIL import Image

from trainer.data import Subject, open_photo
from trainer.models import hub
from trainer.report.scoring.scorer import Scorer


def noise(seed, size=(45, 38)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def mean_cosine(pairs):
    return fmean(torch.cosine_similarity(one, other, dim=0).item() for one, other in pairs)


def load(job, subjects=None):
    return Scorer.load(job.settings, subjects or job.subjects, job.cache_dir)


@torch.no_grad()
def test_scores_equal_the_papers_definitions_on_transformers_own_preprocessing(paper_job, scoring_models):
    job, prompt = paper_job(**scoring_models), "sks toy in a bucket"
    subject = job.subjects[0].model_copy(update={"class_prompt": "a toy"})
    pictures, of_class = [noise(seed) for seed in range(9)], [noise(10, (30, 50)), noise(11)]
    scores = load(job, [subject]).score({prompt: pictures, "a toy": of_class})

    dino, clip = scoring_models.values()

    def features(images):
        inputs = transformers.BitImageProcessorPil.from_pretrained(dino)(images, return_tensors="pt")
        return transformers.Dinov2Model.from_pretrained(dino)(**inputs).pooler_output

    ours, others, photos = map(features, (pictures, of_class, [open_photo(photo.path) for photo in subject.photos]))
    joint = transformers.CLIPModel.from_pretrained(clip)(
        **transformers.CLIPTokenizer.from_pretrained(clip)([prompt], return_tensors="pt"),
        **transformers.CLIPImageProcessorPil.from_pretrained(clip)(pictures, return_tensors="pt"),
    )
    assert scores == pytest.approx(
        {
            "subject_fidelity": mean_cosine(itertools.product(ours, photos)),
            "variety": 1 - mean_cosine(itertools.combinations(ours, 2)),
            "photo_variety": 1 - mean_cosine(itertools.combinations(photos, 2)),
            "prompt_fidelity": mean_cosine(itertools.product(joint.image_embeds, joint.text_embeds)),
            "class_drift": mean_cosine(itertools.product(others, photos)),
            "class_variety": 1 - mean_cosine(itertools.combinations(others, 2)),
        },
        abs=1e-5,
    )


def test_a_prompt_is_scored_against_the_subject_that_it_names(paper_job, scoring_models):
    job = paper_job(dino_model=scoring_models["dino_model"], clip_model="none")
    first, second = job.subjects[0].photos[0], job.subjects[0].photos[2]
    subjects = [Subject(prompt="a photo of sks toy", photos=(first,)), Subject(prompt="a zwx toy", photos=(second,))]
    scorer = load(job, subjects)
    assert scorer.score({"a ZWX toy at night": [second.path]}) == {"subject_fidelity": pytest.approx(1)}
    assert scorer.score({"a photo of a zwx toy": [second.path]}) == {"subject_fidelity": pytest.approx(1)}
    assert scorer.score({"a sks toy at night": [second.path]})["subject_fidelity"] < 0.99


def test_a_hub_that_never_answers_costs_a_notice(paper_job, scoring_models, monkeypatch, caplog, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(hub, "TIMEOUT", 0.3)
        scorer = load(paper_job(dino_model="maker/dino", clip_model=scoring_models["clip_model"]))
        monkeypatch.undo()
    assert re.search(r"maker/dino could not be loaded: Asking .* failed \(ReadTimeout\)", caplog.text)
    assert list(scorer.score({"sks toy": [noise(0)]})) == ["prompt_fidelity"]


def test_a_model_in_the_hubs_cache_is_used_offline_even_with_old_style_files(paper_job, scoring_models, tmp_path):
    """OpenAI's CLIP has only pytorch_model.bin, and sizes that are plain numbers."""
    repository = tmp_path / "cache/models/hub/models--maker--clip"
    snapshot = shutil.copytree(scoring_models["clip_model"], repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    torch.save(transformers.CLIPModel.from_pretrained(snapshot).state_dict(), snapshot / "pytorch_model.bin")
    (snapshot / "model.safetensors").unlink()
    recipe = Path(snapshot, "preprocessor_config.json")
    recipe.write_text(json.dumps(json.loads(recipe.read_text()) | {"size": 28, "crop_size": 28}))

    cached, folder = (
        load(paper_job(dino_model="none", clip_model=name)) for name in ("maker/clip", scoring_models["clip_model"])
    )
    pictures = {"sks toy": [noise(0)]}
    assert cached.score(pictures)["prompt_fidelity"] == pytest.approx(
        folder.score(pictures)["prompt_fidelity"], abs=1e-5
    )


def test_a_model_of_the_wrong_kind_costs_a_notice(paper_job, scoring_models, caplog):
    scorer = load(paper_job(dino_model=scoring_models["clip_model"], clip_model=scoring_models["dino_model"]))
    assert scorer.score({"sks toy": [noise(0)]}) == {}
    assert caplog.text.count("could not be loaded") == 2
