"""What a run that has begun tells its next attempt."""

import shutil
from pathlib import Path

import pytest

from tests.harness import job_for, train
from tests.plan.test_choice import plan  # noqa: F401
from trainer.config import Settings
from trainer.job import Layout
from trainer.plan.continuing import continuing, with_codec_of
from trainer.plan.hardware import Hardware
from trainer.plan.memory import GIB
from trainer.state.manifest import MANIFEST, Manifest

RELEASED = Path(__file__).parents[1] / "storage" / "format-1"


def copy_released(output, **stored):
    """As if its checkpoint had been saved with these settings."""
    file = shutil.copytree(RELEASED, output) / "checkpoint-3" / MANIFEST
    manifest = Manifest.decode(file.read_bytes(), str(file))
    file.write_bytes(manifest.model_copy(update={"settings": manifest.settings | stored}).encode())


@pytest.mark.parametrize(
    ("stored", "notices", "codec"),
    [({"fp8_base": True}, 1, "fp8"), ({"fp8_base": True, "base_precision": "fp8"}, 0, "fp8"), ({}, 0, "int8")],
    ids=str,
)
def test_a_run_on_an_unscaled_fp8_base_stays_in_fp8_with_a_notice(settings, tmp_path, caplog, stored, notices, codec):
    copy_released(tmp_path / "output", **stored)
    continued, resumed = continuing(Settings(**settings()))
    assert resumed.step == 3
    assert with_codec_of(resumed, Layout(recompute=1, frozen_codec="int8"), continued).frozen_codec == codec
    assert caplog.text.count("fp8 with no scales") == notices


@pytest.mark.parametrize(("codec", "notices"), [("int8", 0), ("nf4", 1)])
def test_a_run_that_goes_on_with_another_codec_is_told_so(settings, caplog, codec, notices):
    train(**settings(rank=4, base_precision="int8"), stop_at=1)
    job_for(**settings(rank=4, base_precision=codec))
    assert caplog.text.count(f"the frozen base was in int8. Any further steps take it in {codec}.") == notices


@pytest.mark.parametrize(("asked", "codec"), [({}, "fp8"), ({"base_precision": "int8"}, "int8")], ids=str)
def test_a_run_in_fp8_stays_so_where_the_planner_would_take_int8(settings, monkeypatch, asked, codec):
    train(**settings(rank=4, fp8_base=True), stop_at=1)
    monkeypatch.setattr("trainer.plan.continuing.choose_layout", lambda *_: Layout(recompute=1, frozen_codec="int8"))
    job = job_for(**settings(rank=4, **asked))
    assert job.layout.frozen_codec == job.settings.base_precision == codec


@pytest.mark.parametrize(
    ("host", "is_converted"),
    [
        ({"installed_memory": 512}, False),
        ({"installed_memory": 128}, True),
        ({"host_memory": 128}, True),
        ({"installed_memory": 1}, False),  # neither form would help
    ],
    ids=str,
)
def test_moments_stay_in_fp32_unless_only_8_bits_fit(plan, tmp_path, monkeypatch, host, is_converted):  # noqa: F811
    """All of Flux in fp32 AdamW leaves one card for over 200 GiB of host memory."""
    shutil.copytree(RELEASED, tmp_path / "output")
    card = Hardware(1, gpu_memory=79 * GIB, **{name: size * GIB for name, size in host.items()})
    monkeypatch.setattr(Hardware, "find", lambda *_, **__: card)
    layout = plan("flux", 79).layout
    assert (layout.eight_bit_adam, layout.offload_optimizer) == (is_converted, not is_converted)
