"""The loss on held-out photos."""

import json
import re
import shutil

import pytest
import torch
from PIL import Image

from tests.harness import job_for, master_weights, metrics, on_ranks, train
from tests.train.oracle import batches_of, stock_model, stock_pipeline
from trainer import cli
from trainer.base.errors import BadInput
from trainer.data import prompts
from trainer.report.verdict import Preview, judge

from .acting import attempt, take_steps


@pytest.fixture
def held(tmp_path):
    (folder := tmp_path / "held").mkdir()
    for colour in ("red", "green", "blue"):
        Image.new("RGB", (48, 48), colour).save(folder / f"{colour}.png")
    (folder / "red.txt").write_text("[trigger] in red")
    return folder


def nine_samples():
    from trainer.train import held_out

    held_out.LEAST_HELD_OUT = 8  # three of each photo, which two ranks cannot share evenly


def losses(output):
    rows = map(json.loads, (output / "samples/previews.jsonl").read_text().splitlines())
    return {row["step"]: row["scores"]["held_out_loss"] for row in rows}


def test_it_is_reported_and_chooses_the_checkpoint_and_changes_no_weight(settings, held, capsys):
    job = {"rank": 2, "lora_dropout": 0.1, "max_train_steps": 5, "checkpoints_total_limit": 1}
    job |= {"learning_rate": 2, "lr_scheduler": "constant_with_warmup", "lr_warmup_steps": 50}  # harms more and more
    plain = train(**settings(name="plain", **job))
    job |= {"validation_data_dir": str(held), "validation_steps": 2, "before": nine_samples}
    train(stop_at=2, **settings(**job))  # saved, but stopped before that step is measured
    output = train(**settings(**job))
    torch.testing.assert_close(master_weights(output), master_weights(plain), rtol=0, atol=0)

    measured = losses(output)
    assert list(measured) == [0, 2, 4, 5] and len(set(measured.values())) == 4
    assert [row.get("held_out_loss") for row in metrics(output)] == [None, measured[2], None, measured[4], measured[5]]
    best = min((2, 4, 5), key=measured.get)
    assert best != 5 and {path.name for path in output.glob("checkpoint-*")} == {f"checkpoint-{best}", "checkpoint-5"}
    capsys.readouterr()
    assert cli.main(["status", "--json", str(output)]) == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["recommended_step"], status["scores"]["held_out_loss"]) == (best, measured[best])
    page = (output / "report.html").read_text()
    assert f"Recommended: step {best}" in page and "Held-out loss" in page and f"{measured[best]:.4f}" in page


def stock_loss(job):
    """Of the base model, on latents that the stock VAE makes of the three colours."""
    pipeline = stock_pipeline(job.model.path)
    networks, probes = stock_model(job, pipeline), list(batches_of(job).held_out_probes(3))
    with torch.no_grad():
        colours = torch.tensor([[0, 0, 255], [0, 128, 0], [255, 0, 0]])[..., None, None].expand(3, 3, 32, 32)
        latents = (pipeline.vae.encode(colours / 127.5 - 1).latent_dist.mean - 0.1159) * 0.3611
        clean = [probe["noisy"] - probe["time"] * probe["target"] for probe in probes]
        shown = [int((latents - each).flatten(1).norm(dim=1).argmin()) for each in clean]
        return shown, sum(networks.losses(probe)[0].item() for probe in probes) / len(probes)


@pytest.mark.parametrize("at_once", [1, 3])
def test_it_is_the_same_on_any_ranks_with_any_seed_and_with_class_images(settings, held, photos, tmp_path, at_once):
    job = {"validation_data_dir": str(held), "max_train_steps": 1}
    shown, expected = on_ranks(1, stock_loss, job_for(**settings(**job)))[0]
    assert shown == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    job |= {"seed": 7, "zero_stage": 3, "reg_data_dir": str(shutil.copytree(photos, tmp_path / "class"))}
    output = train(2, before=nine_samples, **settings(class_prompt="a toy", sample_batch_size=at_once, **job))
    assert losses(output)[0] == pytest.approx(expected, rel=1e-5)


def test_the_photos_are_checked_and_kept_out_of_training(settings, held, photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    inside = shutil.move(held, folder)
    given = settings(instance_data_dir=str(folder), validation_data_dir=inside)
    job = job_for(**given)
    assert (len(job.subjects[0].photos), len(job.subjects[0].held_out)) == (5, 3)
    assert prompts(job.subjects, job.settings) == ["a photo of sks toy", "a photo of sks toy in red"]

    def refusal(**changes):
        with pytest.raises(BadInput) as caught:
            job_for(**given | changes)
        return str(caught.value)

    two = [{"instance_data_dir": str(folder), "instance_prompt": prompt} for prompt in ("sks toy", "zwx toy")]
    (folder / "held/red.txt").write_text("sks toy in red")
    assert "no caption for 2 photos" in refusal(instance_data_dir=None, instance_prompt=None, subjects=two)
    assert re.search("--validation_data_dir .* does not exist", refusal(validation_data_dir=f"{inside}-out"))
    assert "5 photos that the run also trains on" in refusal(validation_data_dir=str(photos))
    (folder / "held/blue.png").write_bytes((folder / "held/green.png").read_bytes()[:60])
    assert "blue.png" in refusal()


def test_the_lowest_loss_wins_among_sound_steps_that_were_measured_alike():
    def preview(step, loss, photos="a", **scores):
        scores = {"held_out_loss": loss, "subject_fidelity": step / 10, "prompt_fidelity": 0.3} | scores
        return Preview(step=step, pictures={}, scores=scores, held_out=photos)

    run = [preview(0, 0.1), preview(1, 0.5), preview(2, 0.4), preview(3, 0.3, prompt_fidelity=0.1), preview(4, 0.45)]
    assert judge([*run, preview(5, float("nan"))]).ranking == [2, 4, 1]
    assert judge([*run, preview(5, 0.9, photos="b")]).ranking == [5]


def test_rows_after_an_amended_one_are_kept_and_tensorboard_needs_no_pictures(paper_job, tmp_path):
    with attempt(paper_job(report_to="tensorboard")) as reporter:
        reporter.preview(0, {}, {"held_out_loss": 0.5})
        take_steps(reporter, 1, 2)
        reporter.preview(2, {}, {"held_out_loss": float("inf")})
        take_steps(reporter, 3, 3)
    assert [row.get("held_out_loss", "absent") for row in metrics(tmp_path / "output")] == ["absent", None, "absent"]
    (events,) = (tmp_path / "output/logs").iterdir()
    assert b"scores/held_out_loss" in events.read_bytes() and b"previews" not in events.read_bytes()


@pytest.mark.parametrize("flag", ["mask_data_dir", "reference_data_dir"])
def test_none_takes_the_mask_or_reference_of_a_namesake_that_is_trained_on(settings, photos, held, tmp_path, flag):
    partners = shutil.copytree(photos, tmp_path / "partners")
    for number, photo in enumerate(sorted(held.glob("*.png"))):
        photo.rename(held / f"robot-{number}.png")
    given = {"validation_data_dir": str(held), flag: str(partners) if flag == "mask_data_dir" else [str(partners)]}
    job = settings("flux_kontext", **given)
    with pytest.raises(BadInput, match=r"partners/robot-0.png would serve both .*held/robot-0.png and .*folder held"):
        job_for(**job)

    shutil.copytree(photos, partners / "held")
    (subject,) = job_for(**job).subjects
    for found, folder in ((subject.photos, partners), (subject.held_out, partners / "held")):
        assert [each.mask or each.references[0].path for each in found] == [folder / each.path.name for each in found]


def test_side_files_caption_them_although_the_others_have_a_column(settings, photos, held, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    (folder / "metadata.csv").write_text("file_name,words\nrobot-0.png,sks toy")
    job = settings(instance_data_dir=str(folder), caption_column="words", validation_data_dir=str(held))
    assert job_for(**job).subjects[0].held_out[-1].caption == "a photo of sks toy in red"


@pytest.mark.families
def test_sample_scores_against_the_photos_that_were_trained_on(
    settings, photos, held, scoring_models, tmp_path, capsys
):
    folder = shutil.copytree(photos, tmp_path / "photos")
    inside = {"validation_data_dir": shutil.copytree(held, folder / "held"), "mask_data_dir": folder / "masks"}
    inside["mask_data_dir"].mkdir()
    for name in ("robot-0", "red"):
        Image.new("L", (48, 48), 255).save(folder / f"masks/{name}.png")
    job = settings("sd", rank=2, max_train_steps=1, instance_data_dir=str(folder), **scoring_models)
    output = train(before=nine_samples, **job | {name: str(path) for name, path in inside.items()})

    def scores(*flags):
        capsys.readouterr()
        command = ["sample", output, "--score", held, "--json", "--work_dir", tmp_path / "work", *flags]
        assert cli.main(list(map(str, command))) == 0
        return json.loads(capsys.readouterr().out)["scores"]

    expected = scores("--instance_data_dir", photos)
    assert scores() == expected
    for gone in inside.values():
        shutil.rmtree(gone)
    assert scores() == expected
