import pytest

from trainer.config import Settings
from trainer.data import Subject, describe
from trainer.job import Job, Layout
from trainer.models import Model


@pytest.fixture
def paper_job(photos, tmp_path):
    """A job that is only reported on, and so needs no model."""

    def paper_job(prompt="a photo of sks toy", source="maker/base", work="work", **changes):
        values = {"output_dir": str(tmp_path / "output"), "max_train_steps": 40, "resolution": 32} | changes
        settings = Settings(
            pretrained_model_name_or_path=source, instance_data_dir=str(photos), instance_prompt=prompt, **values
        )
        return Job(
            settings=settings,
            model=Model(path=tmp_path / "base", source=source, family="flux"),
            subjects=(Subject(prompt=prompt, photos=tuple(map(describe, sorted(photos.iterdir())))),),
            layout=Layout(zero_stage=3),
            nodes=2,
            world_size=4,
            work_dir=tmp_path / work,
            cache_dir=tmp_path / "cache",
        )

    return paper_job


@pytest.fixture(scope="session")
def scoring_models(tmp_path_factory):
    """Settings that name a tiny DINOv2 and a tiny CLIP, saved as transformers saves the real ones."""
    import torch
    import transformers

    from trainer.families.miniature import clip_tokenizer

    dino, clip = tmp_path_factory.mktemp("dino"), tmp_path_factory.mktemp("clip")
    layers = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = layers | {"image_size": 28, "patch_size": 7}
    tokenizer = clip_tokenizer()
    text = layers | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": 0}
    narrow = {"intermediate_size": 32}
    torch.manual_seed(0)
    transformers.Dinov2Model(transformers.Dinov2Config(**vision, initializer_range=0.2)).save_pretrained(dino)
    config = transformers.CLIPConfig(text_config=text | narrow, vision_config=vision | narrow, projection_dim=16)
    transformers.CLIPModel(config).save_pretrained(clip)
    transformers.BitImageProcessorPil(size={"shortest_edge": 32}, crop_size=28).save_pretrained(dino)
    transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28).save_pretrained(clip)
    tokenizer.save_pretrained(clip)
    return {"dino_model": str(dino), "clip_model": str(clip)}
