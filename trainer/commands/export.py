"""`dreamfleet export CHECKPOINT DEST`: usable weights from any checkpoint, one tensor at a time, on a CPU."""

import logging
import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from ..base.console import progress
from ..base.errors import BadInput
from ..base.storage import Store, is_remote, open_with_retries
from ..base.storage.clashes import existing, listed, require_inputs_apart
from ..base.storage.scratch import cache_folder
from ..config import Parser, Settings
from ..models import Model, open_model, prediction
from ..models.checks import check_settings
from ..models.layout import INDEX, LORA_FILE
from ..models.single_file import SINGLE_FILE
from ..models.staging import export_names, model_inputs, superseded

if TYPE_CHECKING:
    from ..train.checkpoints import Checkpoint

log = logging.getLogger(__name__)

BASE_MODEL = ("revision", "variant", "base_pipeline")


def main(argv: list[str]) -> int:
    chosen = {name: value for name, value in vars(_parser().parse_args(argv)).items() if value is not None}
    location, destination, weights = chosen.pop("checkpoint"), chosen.pop("destination"), chosen.pop("weights", None)
    store, overwrite = open_with_retries(destination), chosen.pop("overwrite")
    if not overwrite:
        _require_free(store, [INDEX, LORA_FILE, SINGLE_FILE])

    from ..train.checkpoints import open_checkpoint

    checkpoint = open_checkpoint(location)
    slot = "ema" if weights == "ema" or (weights is None and checkpoint.shapes("ema")) else "weight"
    if not checkpoint.shapes(slot):
        raise BadInput(f"{location} has no EMA weights: it was trained without --use_ema. Leave --weights out.")

    # What the run started from is in the checkpoint now, and how its base was named holds for that name only.
    forgotten = ["pretrained_lora_name_or_path", *(BASE_MODEL if "pretrained_model_name_or_path" in chosen else ())]
    settings = checkpoint.settings.replace(**dict.fromkeys(forgotten) | chosen)
    settings = settings.with_defaults(fall_back_to_pipeline=True)  # as the runs did that stored no such setting
    check_settings(settings)
    cache_dir = cache_folder(chosen.get("work_dir"))
    model = _base_model(settings, checkpoint, cache_dir, named=any(name.startswith("pretrained") for name in chosen))
    names = export_names(settings.model_dump(), model)
    require_inputs_apart(model_inputs(settings), store, names, "DEST")
    if not overwrite:
        _require_free(store, names)
    if is_remote(destination):
        with tempfile.TemporaryDirectory(dir=cache_dir) as folder:
            files = _write(settings, model, checkpoint, slot, Path(folder))
            if earlier := existing(store, names):  # it stops counting as a model before any of its files is replaced
                store.delete([files[-1], *superseded(earlier, files)])
            for name in files:
                store.upload(name, Path(folder, name))
    else:
        _write(settings, model, checkpoint, slot, Path(store.url()))
    log.info("Exported the %s of step %d to %s", "EMA" if slot == "ema" else "weights", checkpoint.step, store.url())
    return 0


def _require_free(store: Store, names: list[str]) -> None:
    if taken := existing(store, names):
        raise BadInput(
            f"What exists already in {store.url()} is in the way: {listed(taken)}. "
            "Choose another DEST, or pass --overwrite."
        )


def _parser() -> Parser:
    parser = Parser(prog="dreamfleet export", description="Write what `train` would have exported at a checkpoint.")
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="A checkpoint-N, or a run's output for its newest: folder or s3://.")
    add("destination", metavar="DEST", help="The folder or s3:// URL to write to.")
    add("--overwrite", action="store_true", help="Replace a model in DEST, unless this export reads it.")
    add("--weights", choices=("trained", "ema"), help="Default: ema if the run kept one.")
    add("--export_dtype", choices=("fp32", "bf16", "fp16"), help="Default: as the run would.")
    add("--export_single_file", action="store_true", default=None, help=f"For a full fine-tune, add {SINGLE_FILE}.")
    add("--pretrained_model_name_or_path", metavar="MODEL", help="Where the base model is, if it has moved.")
    add("--pretrained_vae_model_name_or_path", metavar="VAE", help="Where the run's separate VAE is, if it has moved.")
    for name in BASE_MODEL:
        add(f"--{name}", help="As for `train`.")
    add("--work_dir", help="Scratch space, for downloads and for staging an upload.")
    return parser


def _base_model(settings: Settings, checkpoint: "Checkpoint", cache_dir: Path, *, named: bool) -> Model:
    try:
        # A LoRA takes only names and shapes from its base, which is then not downloaded.
        model = open_model(settings, cache_dir, weights=settings.method == "full")
    except BadInput as error:
        raise BadInput(f"{error} If the base model has moved, give --pretrained_model_name_or_path.") from None
    if was := prediction.formerly(checkpoint.manifest.settings, model):
        model = open_model(settings.replace(prediction_type=was), cache_dir, weights=settings.method == "full")
    identity = checkpoint.manifest.identity
    if model.family != identity["family"]:
        raise BadInput(f"The checkpoint is of a {identity['family']} model, and {model.source} is {model.family}.")
    if settings.method == "full" and model.fingerprint() != identity["weights"]:
        if not named:
            raise BadInput(
                f"{model.source} has changed since it was trained. With --pretrained_model_name_or_path, name the "
                "model whose frozen parts the export should have."
            )
        log.warning("%s is not the model that was trained. The export takes its frozen parts from it.", model.source)
    return model


def _write(settings: Settings, model: Model, checkpoint: "Checkpoint", slot: str, folder: Path) -> list[str]:
    from torch import Tensor

    from ..train import export

    shapes = checkpoint.shapes(slot)
    with progress("Exporting", len(shapes), unit="tensor") as meter:

        def read(name: str) -> Tensor:
            meter.advance()
            return checkpoint.read(name, 0, math.prod(shapes[name]), slot).view(shapes[name])

        return export.write(settings, model, shapes, read, folder, checkpoint.manifest.triggers)
