"""`dreamfleet fetch MODEL DEST`: put a model where nodes with no internet can read it."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from ..base.console import progress
from ..base.errors import BadInput
from ..base.storage import Store, is_remote, open_with_retries
from ..base.storage.clashes import existing, listed
from ..base.storage.scratch import cache_folder, human_size, require_space
from ..base.storage.store import Denied, read_if_present
from ..config import Parser
from ..models import Model, layout, prediction
from ..models.licence import in_header
from ..models.opening import Opener
from ..models.staging import pipeline_names

log = logging.getLogger(__name__)

UNFINISHED = ".partial-fetch"
"""Holds the fingerprint of the model that is being copied, so that a second try knows the first one's files."""


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="dreamfleet fetch",
        description="Copy just the files that training needs, as a plain diffusers model, to a folder or a bucket.",
    )
    parser.add_argument("model", metavar="MODEL", help="A Hub name, a folder, a single file or an s3:// URL.")
    parser.add_argument("destination", metavar="DEST", help="The folder or s3:// URL to copy it to.")
    parser.add_argument("--revision", help="The branch, tag or commit of a Hub model.")
    parser.add_argument("--variant", help="Which weight files to take, such as fp16.")
    parser.add_argument("--base_pipeline", help="For a single file: the model that supplies configs and tokenizers.")
    parser.add_argument("--pretrained_vae_model_name_or_path", metavar="VAE", help="A VAE in place of the model's own.")
    parser.add_argument("--prediction_type", choices=("epsilon", "v_prediction"), help="As for `train`.")
    parser.add_argument("--fall_back_to_pipeline", action="store_true", help="As for `train`.")
    parser.add_argument("--work_dir", help="Scratch space, for converted files.")
    arguments = parser.parse_args(argv)

    store = open_with_retries(arguments.destination)
    present = _fingerprint_in(store)
    model = Opener(cache_folder(arguments.work_dir), arguments.variant, fall_back=arguments.fall_back_to_pipeline).open(
        arguments.model,
        revision=arguments.revision,
        base_pipeline=arguments.base_pipeline,
        vae=arguments.pretrained_vae_model_name_or_path,
        prediction_type=arguments.prediction_type,
    )
    if present == model.fingerprint():
        _require_same_prediction(store, model)
        log.info("%s holds this model already", store.url())
        return 0
    if present:
        raise BadInput(f"{store.url()} holds another model. Remove it, or choose another DEST.")

    fingerprint = model.fingerprint().encode()
    if read_if_present(store, UNFINISHED) != fingerprint and (taken := existing(store, pipeline_names(model))):
        raise BadInput(f"{store.url()} holds parts of another model: {listed(taken)}. Choose another DEST.")

    files = _files(model)
    for name in existing(store, filter(layout.is_notice, files)):
        files.pop(name, None)
    size = sum(file.stat().st_size for file in files.values())
    if not is_remote(arguments.destination):
        require_space(Path(store.url()), size, "the model", "DEST")
    store.write(UNFINISHED, fingerprint)
    with progress("Copying", len(files), unit="file") as meter:
        for name, file in files.items():
            store.upload(name, file)
            meter.advance()
    licence = in_header(model.source, arguments.revision, cache_folder(arguments.work_dir))
    if licence and not existing(store, ["LICENSE"]):  # the header stays behind
        store.write("LICENSE", f"{licence}\n".encode())
    # Last, since it is what makes the files a model.
    store.write(
        layout.INDEX, json.dumps(model.portable_index | {layout.FINGERPRINT: model.fingerprint()}, indent=2).encode()
    )
    with suppress(Denied):  # the right to write is enough
        store.delete([UNFINISHED])
    log.info("Copied %s. Train with --pretrained_model_name_or_path %s", human_size(size), store.url())
    return 0


def _fingerprint_in(store: Store) -> str | None:
    if layout.INDEX not in store.list(layout.INDEX):
        return None
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(store.read(layout.INDEX))[layout.FINGERPRINT])
    raise BadInput(f"{store.url()} holds a model already. Remove it, or choose another DEST.")


def _require_same_prediction(store: Store, model: Model) -> None:
    """The fingerprint is of the weights alone."""
    try:
        theirs = prediction.of(json.loads(read_if_present(store, "scheduler/scheduler_config.json") or b""))
    except ValueError:
        raise BadInput(f"The scheduler in {store.url()} is damaged. Remove it all, or choose another DEST.") from None
    if theirs != (ours := prediction.of(model.config("scheduler"))):
        raise BadInput(f"{store.url()} holds this model for {theirs}, not {ours}. Remove it, or choose another DEST.")


def _files(model: Model) -> dict[str, Path]:
    names = list(filter(layout.is_notice, layout.files_in(model.path)))
    for component in model.components:
        names += [
            f"{component}/{name}"
            for name in layout.needed_files(layout.files_in(model.folder(component)), model.variant)
        ]
    return {name: model.path / name for name in names}
