"""A family that has only a modular pipeline: its files as they are published, and the code that we hand to users."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from tests.families.stock import PROMPTS, Stock, family_of
from tests.families.test_against_pipelines import assert_same_call
from tests.harness import job_for, master_weights, train
from tests.models.conftest import hub  # noqa: F401
from tests.models.stock import opened
from tests.train.test_sharding import compile_without_generating_code
from trainer import cli
from trainer.base.errors import BadInput
from trainer.base.seeds import derive_seed
from trainer.models.loading import load_component, load_pipeline
from trainer.report.usage import loading_code
from trainer.train.stock import StockSampler

pytestmark = pytest.mark.families

INDEX = "modular_model_index.json"
PREVIEWS = {"validation_prompt": ["sks toy"], "num_validation_images": 1, "dino_model": "none", "clip_model": "none"}


@pytest.fixture
def published(miniature, tmp_path):
    """The tokenizer lies with the text encoder, the upsampler elsewhere, and the authors' own files at the top."""
    folder = shutil.copytree(miniature("flux3"), tmp_path / "published")
    template = (file := folder / "tokenizer/chat_template.jinja").read_text()
    file.unlink()
    (folder / "tokenizer/chat_template.json").write_text(json.dumps({"chat_template": template}))
    shutil.copytree(folder / "tokenizer", folder / "text_encoder", dirs_exist_ok=True)
    shutil.rmtree(folder / "tokenizer")
    index = json.loads((folder / INDEX).read_text())
    index["tokenizer"][2]["subfolder"] = "text_encoder"
    index["prompt_upsampler"][2]["pretrained_model_name_or_path"] = "owner/upsampler"
    (folder / INDEX).write_text(json.dumps(index))
    for name in ("model.safetensors", "config.json", "LICENSE.md"):
        (folder / name).write_text(name)
    return folder


def test_the_published_layout_is_planned_and_fetched(hub, published, miniature, tmp_path):  # noqa: F811
    hub.add("owner/klein", published)
    opened("owner/klein", tmp_path, weights=False)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    assert cli.main(["fetch", "owner/klein", str(tmp_path / "copy"), "--work_dir", str(tmp_path)]) == 0
    assert "model.safetensors" not in hub.downloads
    assert (tmp_path / "copy/LICENSE.md").is_file()

    stock, copy = Stock.load(miniature("flux3")), Stock.load(tmp_path / "copy")
    assert_close(copy.run(prompt="sks"), stock.run(prompt="sks"), rtol=0, atol=0)
    tokenizer = load_component(opened("owner/klein", tmp_path), "tokenizer")
    assert_close(stock.family.tokenize("text_encoder", tokenizer, ["sks"]), stock.tokens("text_encoder", "sks"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"_class_name": "WanModularPipeline"}, "a WanModularPipeline, which cannot be trained"),
        ({"vae": ["mine", "Mine", {}]}, r"mine\.py.*never run"),
        ({"tokenizer": ["transformers", "LlavaProcessor", {"subfolder": "../model"}]}, "no tokenizer/ folder"),
        ({"transformer": None}, "has no transformer"),
    ],
)
def test_a_modular_index_is_checked_as_a_classic_one_is(published, tmp_path, changes, cause):
    (published / INDEX).write_text(json.dumps(json.loads((published / INDEX).read_text()) | changes))
    with pytest.raises(BadInput, match=cause):
        opened(published, tmp_path)


def test_each_prompt_is_padded_to_a_window_of_its_own(miniature):
    stock = Stock.load(miniature("flux3"), max_sequence_length=480)
    assert [len(states) for states in stock.encode(PROMPTS).values()] == [80, 240]
    assert_same_call(stock)


@pytest.mark.parametrize(("kind", "method"), [("flux3", "lora"), ("flux3", "full"), ("flux3-distilled", "full")])
def test_the_model_cards_code_and_sample_draw_the_last_preview(settings, tmp_path, monkeypatch, capfd, kind, method):
    job = settings(kind, method=method, seed=0, learning_rate=1e-2, **PREVIEWS)
    output = train(**job)
    command = ["sample", str(output), "--prompt", "sks toy", "--num_images", "1", "--dest", str(tmp_path / "drawn")]
    assert cli.main([*command, "--work_dir", str(tmp_path)]) == 0
    assert "it/s" not in capfd.readouterr().err, "the stock progress bar"

    code = loading_code(job_for(**job), str(output))
    assert "fetch" not in code
    seeded = f"pipe(generator=torch.Generator().manual_seed({derive_seed(0, 'preview', 0)}),"
    monkeypatch.chdir(tmp_path)
    exec(code.replace("'cuda'", "'cpu'").replace("bfloat16", "float32").replace("pipe(", seeded), {})
    expected = np.asarray(Image.open("picture.png"), int)
    for file in (max(output.glob("samples/*/*.png")), *(tmp_path / "drawn").glob("*.png")):
        assert np.abs(np.asarray(Image.open(file)) - expected).max() <= 1, file


def test_a_negative_prompt_is_heeded_or_refused(miniature):
    def draw(kind, negative, guidance):
        family = family_of(miniature(kind))
        sampler = StockSampler(family.model, None, family.settings)
        sampler.steer_away(negative, guidance, None)
        return sampler.draw("sks", 0, (32, 32), 2, guidance)

    assert draw("flux3", "blurred", 4.0) != draw("flux3", None, 4.0)
    for kind, guidance in (("flux3", 1.0), ("flux3-distilled", 4.0)):
        with pytest.raises(BadInput, match="no effect without guidance"):
            draw(kind, "blurred", guidance)


def test_sequential_offloading_draws_the_same(miniature):
    pipeline = load_pipeline(family_of(miniature("flux3")).model)
    call = {"prompt": "sks", "height": 32, "width": 32, "num_inference_steps": 2, "guidance_scale": 4.0}
    expected = pipeline(generator=torch.Generator().manual_seed(0), **call).images
    pipeline.enable_sequential_cpu_offload("cpu")
    assert pipeline(generator=torch.Generator().manual_seed(0), **call).images == expected


@pytest.mark.parametrize("stage", [1, 2])
def test_the_references_blocks_may_go_unused_under_zero(settings, stage):
    job = {"max_train_steps": 2, "method": "full", "adam_epsilon": 1e-3}
    plain = train(**settings("flux3", "plain", **job, zero_stage=0, train_batch_size=4))
    sharded = train(2, **settings("flux3", "sharded", **job, zero_stage=stage, gradient_accumulation_steps=2))
    assert_close(master_weights(sharded), master_weights(plain), rtol=0, atol=1e-5)


def test_compiled_blocks_train_and_preview_as_plain_ones_do(settings):
    job = PREVIEWS | {"rank": 4, "seed": 0, "max_train_steps": 2, "adam_epsilon": 1e-3}
    plain = train(**settings("flux3", "plain", **job))
    compiled = train(**settings("flux3", "compiled", **job, compile="on"), before=compile_without_generating_code)
    assert_close(master_weights(compiled), master_weights(plain), rtol=0, atol=1e-5)
    ours, theirs = (np.asarray(Image.open(max(each.glob("samples/*/*.png"))), int) for each in (compiled, plain))
    assert np.abs(ours - theirs).max() <= 1
