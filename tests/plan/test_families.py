"""The planner on each family: against a count of the live tensors in a pass with no values, and against benchmarks."""

import shutil
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import architectures
from benchmarks.families import CASES
from tests.plan.test_choice import MEASURED, plan  # noqa: F401
from trainer.families.fused import geglu, group_norm, layer_norm, rotary
from trainer.families.model import family_for
from trainer.families.spec import ATTENTION, JOINT_ATTENTION
from trainer.job import Layout
from trainer.plan import summary
from trainer.plan.memory import saved_values
from trainer.plan.workload import Workload
from trainer.train.model import TrainingModel

pytestmark = pytest.mark.families

H100 = 81559 / 1024  # GiB, all of which these benchmarks may take
LONGEST_PROMPT = {
    "flux": {"states": (1, 512, 4096), "pooled": (1, 768)},
    "chroma": {"states": (1, 512, 4096), "mask": (1, 512)},
    "flux2-klein": {"states": (1, 512, 7680)},
    "flux3-klein": {"states/0": (480, 20480)},
    "krea2": {"states": (1, 512, 12, 2560)},
    "qwen-image": {"states": (1, 512, 3584)},
    "qwen-2.1": {"states/0": (512, 4096)},
    "sdxl": {"states": (1, 77, 768), "states_2": (1, 77, 1280), "pooled": (1, 1280)},
    "z-image": {"states/0": (512, 2560)},
}


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        given = storages((args, kwargs))
        for key, storage in storages(result).items():
            if key not in given:
                self.live[key] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, key)
        return result


def storages(tree):
    found = (leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return {storage._cdata: storage for storage in found}


class OneKernel(torch.autograd.Function):
    """Attention as a GPU runs it. With no device, torch would spell it out and keep its scores."""

    @staticmethod
    def forward(ctx, query, *others):
        output = torch.empty_like(query.transpose(1, 2).contiguous()).transpose(1, 2)
        ctx.save_for_backward(query, *others, output)
        return output


def without_values(shape):
    return torch.empty(shape, device="meta", dtype=torch.bfloat16)


@pytest.fixture
def planned_and_kept(plan, monkeypatch):  # noqa: F811
    def attention(query, key, value, attn_mask=None, **_):
        return OneKernel.apply(query, key, value, attn_mask)

    def dropout(values, share, *_):
        """As a GPU runs it, with a mask of bytes."""
        return torch.native_dropout(values, share, True)[0] if share else values

    def count(model, **options):
        job = plan(model, 1000, resolution=1024, max_train_steps=1, **options)
        family = family_for(job.model, job.settings)
        denoiser = TrainingModel(job, family).denoiser.to("meta", torch.bfloat16)
        if "compile" not in options:
            family.fuse(denoiser)
        side, channels = 1024 // job.model.vae_scale, family.spec.latent_channels(job.model.config("vae"))
        noisy, time = without_values((1, channels, side, side)), without_values(1).float()
        text = {name: without_values(shape) for name, shape in LONGEST_PROMPT[model].items()}
        with LiveBytes() as counter:
            prediction = family.predict(denoiser, noisy, time, text, without_values((1, 6)))
        kept = sum(counter.live.values()) / prediction.element_size()
        return saved_values(Workload.of_job(job), job.settings, job.layout), kept

    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(F, "dropout", dropout)
    for kernels in (geglu, group_norm, layer_norm, rotary):
        monkeypatch.setattr(kernels, "_launch", lambda *_: None)
    return count


@pytest.mark.parametrize("options", [{"rank": 16}, {"rank": 16, "compile": "off"}, {}], ids=["fused", "stock", "full"])
@pytest.mark.parametrize("model", LONGEST_PROMPT)
def test_the_values_that_eager_blocks_save_are_counted(planned_and_kept, model, options):
    planned, kept = planned_and_kept(model, **options)
    assert planned == pytest.approx(kept, rel=0.03)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("sdxl", {"lora_layers": f"{ATTENTION},proj_in,proj_out,ff.net.0.proj,ff.net.2,conv1,conv2,time_emb_proj"}),
        ("sdxl", {"lora_dropout": 0.1}),
        ("flux", {"lora_layers": f"{ATTENTION},ff.net.0.proj,ff.net.2,proj_mlp,proj_out,norm.linear,norm1.linear"}),
        ("flux", {"lora_dropout": 0.1}),
        ("chroma", {"lora_layers": f"{JOINT_ATTENTION},distilled_guidance_layer.out_proj"}),
        ("qwen-image", {"lora_layers": f"{JOINT_ATTENTION},net.0.proj,net.2,img_mod.1,txt_mod.1"}),
        ("flux2-klein", {"lora_layers": "to_qkv_mlp_proj,linear_in,linear_out,timestep_embedder.linear_2"}),
        ("z-image", {"lora_layers": f"{ATTENTION},w1,w2,w3", "lora_dropout": 0.1}),
    ],
    ids=str,
)
def test_more_layers_and_dropout_are_never_counted_too_low(planned_and_kept, model, options):
    planned, kept = planned_and_kept(model, rank=16, **options)
    assert kept <= planned <= 1.2 * kept


SSD_1B = {
    "mid_block_type": "UNetMidBlock2D",
    "transformer_layers_per_block": [1, [2, 2], [4, 4]],
    "reverse_transformer_layers_per_block": [[4, 4, 10], [2, 1, 1], 1],
}


@pytest.mark.parametrize("changes", [SSD_1B, {"use_linear_projection": False}], ids=["pruned", "not fused"])
def test_a_unet_that_differs_from_sdxls_is_counted(planned_and_kept, tmp_path, changes):
    folder = architectures.write("sdxl", tmp_path / "other", "meta", **changes)
    planned, kept = planned_and_kept("sdxl", rank=16, pretrained_model_name_or_path=str(folder))
    assert planned == pytest.approx(kept, rel=0.03)


@pytest.fixture
def plan_of_family(plan, photos, tmp_path):  # noqa: F811
    def as_measured(name):
        case = CASES[name]
        options = {"rank": 16} if case.ranks == 1 else {"zero_stage": 3}
        if case.edits:
            options["reference_data_dir"] = [str(shutil.copytree(photos, tmp_path / "before"))]
        job = plan(case.model, H100, slots=(case.ranks,), resolution=1024, **options)
        return job.model_copy(update={"layout": Layout(**MEASURED[name]["layout"])})

    return as_measured


@pytest.mark.parametrize("name", [name for name in MEASURED if name in CASES])
def test_a_familys_memory_is_a_little_above_what_was_measured(plan_of_family, name):
    peak = MEASURED[name]["peak_gpu_gib"]
    assert peak <= summary.memory(plan_of_family(name))["gpu_peak_gib"] <= 1.1 * peak


def test_captions_that_keep_their_lengths_are_not_compiled_one_by_one(plan, photos, tmp_path):  # noqa: F811
    captioned = shutil.copytree(photos, tmp_path / "captioned")
    for words, photo in enumerate(sorted(captioned.iterdir()), 1):
        photo.with_suffix(".txt").write_text("a " * words)
    job = {"rank": 16, "max_train_steps": 400}
    assert plan("qwen-image", 79, **job).layout.compile
    assert not plan("qwen-image", 79, **job, instance_data_dir=str(captioned)).layout.compile
    assert plan("chroma", 79, **job, instance_data_dir=str(captioned)).layout.compile
