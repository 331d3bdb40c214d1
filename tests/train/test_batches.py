"""What the step is fed, and the caches that it comes from."""

import json
import shutil
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from tests.harness import job_for, master_weights, metrics, on_ranks, train
from tests.train.oracle import batches_of, stock_pipeline
from trainer.data import Dataset


def every_ranks_batch(job, ranks):
    batches = batches_of(job)
    runtime, dealt = batches._runtime, []
    for rank in range(ranks):
        runtime.world = replace(runtime.world, rank=rank, size=ranks)
        dealt += [batch.tensors for batch in batches.at(0)]
    return dealt


def test_five_photos_feed_eight_ranks_each_with_its_own_caption(settings, photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "captioned")
    files = sorted(folder.iterdir())
    for number, file in enumerate(files):
        file.with_suffix(".txt").write_text(f"robot number {number}")
    job = job_for(**settings("flux", instance_data_dir=str(folder), global_batch_size=8, max_train_steps=1))
    dealt = on_ranks(1, every_ranks_batch, job, 8)[0]

    pipeline = stock_pipeline(job.model.path)
    with torch.no_grad():
        pixels = np.stack([Image.open(file).resize((32, 32), Image.Resampling.LANCZOS) for file in files])
        posterior = pipeline.vae.encode(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1).latent_dist
        latents = (posterior.mean - 0.1159) * 0.3611
        captions = [f"robot number {number}" for number in range(5)]
        states, *_ = pipeline.encode_prompt(captions, None, max_sequence_length=64)
    seen = []
    for batch in dealt:
        latent = batch["noisy"] - batch["time"] * batch["target"]
        seen.append(int((latents - latent).flatten(1).norm(dim=1).argmin()))
        torch.testing.assert_close(batch["text/states"][0], states[seen[-1]])
    assert len(seen) == 8
    assert set(seen) == set(range(5))
    assert len({batch["time"].item() for batch in dealt}) == 8


def latents_drawn(job, steps):
    batches = batches_of(job)
    drawn = [batches.at(step)[0].tensors for step in range(steps)]
    return torch.cat([batch["noisy"] - batch["time"] * batch["target"] for batch in drawn])


def test_the_cache_keeps_the_vaes_distribution_and_not_one_draw(settings, photos, tmp_path):
    (folder := tmp_path / "one").mkdir()
    shutil.copy(next(photos.iterdir()), folder)
    job = job_for(**settings(instance_data_dir=str(folder), max_train_steps=200))
    drawn = on_ranks(1, latents_drawn, job, 200)[0]

    picture = Dataset(job.subjects, job.settings, job.model.multiple).batch(0, 1)[0][0].view.pixels()
    with torch.no_grad():
        pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 127.5 - 1
        spread = stock_pipeline(job.model.path).vae.encode(pixels).latent_dist.std[0] * 0.3611
    torch.testing.assert_close(drawn.std(0), spread, rtol=0.25, atol=0)


def forbid_encoding():
    from trainer.train import batches, text

    batches.load = text.load = None


def test_a_second_run_loads_no_encoder_and_a_changed_photo_is_never_stale(settings, photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    job = {"instance_data_dir": str(folder), "work_dir": str(tmp_path / "work"), "max_train_steps": 5}
    first = master_weights(train(**settings(name="first", **job)))
    second = master_weights(train(**settings(name="second", **job), before=forbid_encoding))
    torch.testing.assert_close(second, first, rtol=0, atol=0)

    Image.new("RGB", (48, 48), "green").save(next(folder.iterdir()))
    changed = master_weights(train(**settings(name="changed", **job)))
    assert not torch.equal(changed["transformer.proj_out.weight"], first["transformer.proj_out.weight"])


def test_a_mask_keeps_the_loss_to_what_it_covers(settings, photos, tmp_path):
    (masks := tmp_path / "masks").mkdir()
    mask = Image.new("L", (48, 48))
    mask.paste(255, (0, 0, 24, 48))
    for photo in photos.iterdir():
        mask.save(masks / photo.name)
    job = job_for(**settings(mask_data_dir=str(masks), masked_loss=True, max_train_steps=1))
    ((left, right),) = on_ranks(1, loss_with_each_side_spoilt, job)
    assert left > 1e5
    assert right < 1e2


def loss_with_each_side_spoilt(job):
    from tests.train.oracle import stock_model

    networks, (batch,) = stock_model(job, stock_pipeline(job.model.path)), batches_of(job).at(0)
    losses = []
    for column in (0, -1):
        target = batch.tensors["target"].clone()
        target[..., column] = 1e4
        losses.append(networks.losses(batch.tensors | {"target": target})[0].item())
    return losses


def test_an_edited_tokenizer_is_never_stale(settings, miniature, tmp_path):
    model = shutil.copytree(miniature("sd"), tmp_path / "model")
    job = {"pretrained_model_name_or_path": str(model), "work_dir": str(tmp_path / "work"), "max_train_steps": 1}
    before = metrics(train(**settings("sd", "before", **job)))[0]["loss"]
    config = model / "tokenizer" / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_max_length": 4}))
    assert metrics(train(**settings("sd", "after", **job)))[0]["loss"] != before


class Groups(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.used = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            group = next(each for each in args if isinstance(each, torch.ScriptObject))
            self.used.add(dist.ProcessGroup.unbox(group).group_name)
        return operator(*args, **kwargs or {})


def groups_that_wait_for_the_caches(job):
    with Groups() as groups:
        world = batches_of(job)._runtime.world
    return groups.used, world.control.group_name


def test_ranks_wait_for_the_caches_outside_the_group_that_times_out(settings):
    for used, patient in on_ranks(2, groups_that_wait_for_the_caches, job_for(2, **settings())):
        assert used == {patient}
