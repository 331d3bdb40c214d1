"""What the harness's fork server imports once, for every rank that it starts."""

import gc
import os

import diffusers
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from trainer.base.console import setup_logging
from trainer.base.storage import open_store
from trainer.engine.ops import forbid_compiling
from trainer.families import SPECS

setup_logging(0)
if not os.environ.get("TESTS_USE_GPU"):  # there it may initialise CUDA, which cannot be forked
    forbid_compiling()
    import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401

    open_store("s3://preload")  # loads boto3's service model, and contacts nothing

import tests.families.kinds  # noqa: E402, F401
import trainer.cli  # noqa: E402
import trainer.commands.launch  # noqa: E402
import trainer.train.run  # noqa: E402, F401

# Both libraries import a class only when it is first asked for.
for spec in SPECS.values():
    getattr(diffusers, spec.pipeline_class), getattr(diffusers, spec.denoiser_class)
_ = transformers.CLIPTextModel, transformers.T5EncoderModel
get_checkpoint_conversion_mapping("t5")  # compiles a thousand patterns
gc.freeze()
