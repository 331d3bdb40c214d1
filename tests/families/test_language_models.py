"""Vision-language models as text encoders: the names that they were published under, and how much of them is kept."""

import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from tests.families.stock import PROMPTS, Stock, family_of
from tests.models.stock import edit_json
from trainer.models.loading import load_component
from trainer.train.encoders import Encoder


@pytest.mark.parametrize(
    ("kind", "prefixes", "layers"),
    [
        ("qwen-image", {"model.language_model.": "model.", "model.visual.": "visual."}, 2),
        (
            "flux2-dev",
            {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head.", "model.": ""},
            30,
        ),
        ("krea2", {"": "model."}, 35),
        ("flux2", {}, 27),
        ("flux3", {}, 32),
        ("z-image", {"": "model."}, 2),
    ],
)
def test_only_the_needed_layers_are_read_from_a_published_encoder(miniature, tmp_path, kind, prefixes, layers):
    stock, folder = Stock.load(miniature(kind)), shutil.copytree(miniature(kind), tmp_path / "model")
    whole = stock.pipeline.text_encoder

    def published(name):
        return next((old + name.removeprefix(new) for new, old in prefixes.items() if name.startswith(new)), name)

    save_file(
        {published(name): value.clone() for name, value in whole.state_dict().items()},
        folder / "text_encoder/model.safetensors",
    )
    family = family_of(folder)
    part = Encoder(family.model, "text_encoder", torch.float32, torch.device("cpu"), family.used_part).whole()
    assert {name.partition(".")[0] for name, _ in part.named_parameters()} - {"norm"} == {"embed_tokens", "layers"}
    assert len(part.layers) == layers
    tokens = family.tokenize("text_encoder", stock.pipeline.tokenizer, PROMPTS[:1])
    assert_close(*(family.encode_text("text_encoder", each, tokens) for each in (part, whole)))


@pytest.mark.parametrize("kind", ["flux2-dev"])
def test_a_processor_serves_as_its_tokenizer(miniature, tmp_path, kind):
    """As FLUX.2 dev is published. Llama's class pads on the left."""
    stock, folder = Stock.load(miniature(kind)), shutil.copytree(miniature(kind), tmp_path / "model")
    edit_json(folder / "model_index.json", tokenizer=["transformers", "PixtralProcessor"])
    edit_json(folder / "tokenizer/tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    family, stock.pipeline.tokenizer.padding_side = family_of(folder), "left"
    ours = family.tokenize("text_encoder", load_component(family.model, "tokenizer"), PROMPTS)
    assert_close(ours, family.tokenize("text_encoder", stock.pipeline.tokenizer, PROMPTS))


@pytest.mark.parametrize("kind", ["qwen-image", "krea2"])
def test_a_prompt_is_cached_without_padding_and_masked_only_beside_a_longer_one(miniature, kind):
    stock = Stock.load(miniature(kind))
    alone, together = stock.encode(["dog", "cat"]), stock.encode(["dog", "a dog"])
    assert (alone.keys(), alone["states"].shape[1]) == ({"states"}, 3 + 5)  # the closing has five tokens
    assert together["states_mask"].sum(1).tolist() == [3 + 5, 5 + 5]
