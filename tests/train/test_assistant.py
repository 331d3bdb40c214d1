"""An assistant LoRA, against stock diffusers with two of peft's adapters."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tests.harness import job_for, master_weights, metrics, on_ranks, train
from tests.models.stock import add_lora
from tests.train.oracle import batches_of, draw, stock_model, stock_pipeline, with_weights
from trainer.base.errors import BadInput
from trainer.base.seeds import derive_seed
from trainer.cluster.agreement import facts_of
from trainer.engine.units import logical_name
from trainer.families.model import family_for
from trainer.models.lora import Adapter
from trainer.plan.workload import Workload
from trainer.state.identity import recipe_changes
from trainer.train.assistant import add_assistant, switched_off
from trainer.train.checkpoints import open_checkpoint
from trainer.train.checkpoints.choice import notices
from trainer.train.lora import StartingWeights
from trainer.train.model import TrainingModel

FLAG = "assistant_lora_name_or_path"
LAYERS = {  # some that the run adapts too and some that it does not, in blocks and outside them
    "flux": ["to_q", "to_v", "proj_out", "norm1.linear"],
    "z-image-turbo": ["to_q", "w2", "t_embedder.mlp.0"],
}
STEADY = {"adam_epsilon": 1e-3, "adam_weight_decay": 0, "learning_rate": 1e-2, "max_train_steps": 2, "seed": 0}


@pytest.fixture
def assistant(miniature, tmp_path):
    def assistant(kind="flux", layers=None):
        weights = add_lora(stock_pipeline(miniature(kind)), layers or {"transformer": LAYERS[kind]}, rank=3, alpha=3)
        save_file({name: 3 * tensor for name, tensor in weights.items()}, tmp_path / "assistant.safetensors")
        return str(tmp_path / "assistant.safetensors")

    return assistant


def textbook_run(job, file):
    """`job` has no assistant: peft loads that."""
    settings, batches = job.settings, batches_of(job)
    ours = TrainingModel(job, family_for(job.model, settings)).denoiser
    shapes = {logical_name("transformer", name): p.shape for name, p in ours.named_parameters()}
    start = StartingWeights(job, shapes, with_lora=False)
    pipeline = with_weights(job, {name: start.read(name, 0, size.numel()).view(size) for name, size in shapes.items()})
    denoiser = pipeline.transformer
    trained = {logical_name("transformer", name): p for name, p in denoiser.named_parameters() if p.requires_grad}
    denoiser.load_lora_adapter(load_file(file), adapter_name="assistant")
    for layer in denoiser.modules():
        if hasattr(layer, "lora_A"):
            layer.set_adapter(list(layer.lora_A))
    for parameter in trained.values():
        parameter.requires_grad_()

    networks, losses = stock_model(job, pipeline), []
    optimizer = torch.optim.AdamW(trained.values(), settings.learning_rate, eps=settings.adam_epsilon, weight_decay=0)
    for step in range(settings.max_train_steps):
        (batch,) = batches.at(step * job.global_batch_size)
        losses.append(networks.losses(batch.tensors)[0])
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), settings.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
    return {name: parameter.detach() for name, parameter in trained.items()}, [loss.item() for loss in losses]


@pytest.mark.parametrize(
    ("kind", "method", "ranks", "stage"),
    [("flux", "lora", 1, 0), ("z-image-turbo", "lora", 2, 3), ("z-image-turbo", "full", 2, 2)],
)
def test_it_takes_part_in_training_and_in_no_picture_or_export(
    settings, assistant, tmp_path, kind, method, ranks, stage
):
    job, file = STEADY | {"method": method, "validation_guidance_scale": 2.0}, assistant(kind)
    job |= {"validation_prompt": ["sks toy"], "num_validation_images": 1, "validation_steps": 1}
    job |= {"dino_model": "none", "clip_model": "none", "with_prior_preservation": True, "class_prompt": "a toy"}
    job |= {"rank": 4, "lora_alpha": 8} if method == "lora" else {}
    job |= {"class_data_dir": str(tmp_path / "class"), "num_class_images": 1}
    output = train(ranks, **settings(kind, **job, zero_stage=stage, **{FLAG: file}))

    plain = job_for(**settings(kind, "plain", **job, train_batch_size=ranks))
    ((weights, losses),) = on_ranks(1, textbook_run, plain, file)
    assert [row["loss"] for row in metrics(output)] == pytest.approx(losses, rel=1e-4)
    assert_close(master_weights(output), weights, rtol=0, atol=1e-4)

    def gap(picture, pipeline, prompt, *purpose):
        stock = draw(pipeline, prompt, derive_seed(0, *purpose, 0), output_type="pil", guidance_scale=2.0)
        return np.abs(np.asarray(Image.open(picture), int) - np.asarray(stock)).max()

    pipeline, preview = stock_pipeline(plain.model.path), max(output.glob("samples/*/*.png"))
    assert gap(*(tmp_path / "class").glob("*.png"), pipeline, "a toy", "class image", "a toy") <= 1
    if method == "lora":
        pipeline.load_lora_weights(output, weight_name="pytorch_lora_weights.safetensors")
    else:
        pipeline = stock_pipeline(output)
    previews = sorted(preview.parent.glob("*.png"))
    assert min(gap(each, pipeline, "sks toy", "preview") for each in previews) <= 1
    pipeline.load_lora_weights(load_file(file), adapter_name="assistant")
    assert min(gap(each, pipeline, "sks toy", "preview") for each in previews) > 5


def test_one_traced_graph_serves_with_it_and_without():
    network, tokens = torch.nn.Sequential(layer := torch.nn.Linear(2, 2)), torch.ones(1, 2)
    adapter = Adapter(np.ones((1, 2), "f"), np.ones((2, 1), "f"), 0.5, (2, 2))
    layers = add_assistant(network, {"0": adapter}, torch.float32)
    traced = torch.fx.symbolic_trace(network)
    with switched_off(layers):
        assert torch.equal(traced(tokens), layer(tokens))
    assert torch.equal(traced(tokens), layer(tokens) + 1)


def test_what_cannot_assist_is_refused_before_workers_start(settings, assistant, tmp_path):
    with pytest.raises(BadInput, match="only the transformer's linear layers"):
        job_for(**settings(**{FLAG: assistant(layers={"text_encoder": ["q_proj"]})}))
    with pytest.raises(BadInput, match="not a layer that can be trained"):
        job_for(**settings("sd", **{FLAG: assistant()}))
    with pytest.raises(BadInput, match=r"There is no .*lost"):
        job_for(**settings(**{FLAG: str(tmp_path / "lost.safetensors")}))
    (tmp_path / "output").mkdir()
    inside = (tmp_path / "assistant.safetensors").rename(tmp_path / "output/pytorch_lora_weights.safetensors")
    with pytest.raises(BadInput, match=f"which is read as --{FLAG}"):
        job_for(**settings(rank=4, **{FLAG: str(inside)}))


def test_the_plan_counts_its_values_without_reading_it_again(settings, assistant):
    file = Path(assistant())
    job, values = job_for(**settings(**{FLAG: str(file)})), sum(map(torch.numel, load_file(file).values()))
    file.unlink()
    assert Workload.of_job(job).assistant == values


def test_a_distilled_model_without_one_gets_a_warning(settings, assistant, caplog):
    job_for(**settings("flux"))
    job_for(**settings("flux-schnell", **{FLAG: assistant()}))
    assert "is distilled" not in caplog.text
    job_for(**settings("flux-schnell"))
    assert "is distilled to draw in a few steps" in caplog.text


def test_adding_one_changes_a_run_that_stored_no_such_setting(settings, assistant):
    stored = job_for(**settings()).settings.model_dump(mode="json", exclude={FLAG})
    assert list(recipe_changes(stored, job_for(**settings(**{FLAG: assistant()})))) == [FLAG]


@pytest.mark.families
def test_one_that_was_replaced_is_noticed(settings, assistant):
    job = settings(rank=2, max_train_steps=1, **{FLAG: assistant()})
    manifest = open_checkpoint(train(**job)).manifest
    longer = job | {"max_train_steps": 2}

    def told():
        return [text for text in notices(manifest, job_for(**longer), manifest.tensors) if FLAG in text]

    facts = facts_of(job_for(**longer))
    assert train(**job) and not told()
    save_file({name: 2 * tensor for name, tensor in load_file(job[FLAG]).items()}, job[FLAG])
    assert told() and facts_of(job_for(**longer)) != facts
    with pytest.raises(BadInput, match=f"the weights of --{FLAG} have changed"):
        train(**job)
