"""Few-step models, which plain training turns back into slow ones."""

import logging

from ..base.errors import BadInput
from ..base.storage import open_store
from ..base.storage.clashes import require_inputs_apart
from ..base.storage.scratch import cache_folder
from ..config import Settings
from ..models import Model
from ..models.twin import open_twin
from ..state.ownership import written_names

log = logging.getLogger(__name__)

FLAG = "--assistant_lora_name_or_path"


def check_assistant(settings: Settings, model: Model) -> tuple[str | None, int]:
    """Its digest and how many values it has, if there is one. This also brings it to the node, for the workers."""
    if location := settings.assistant_lora_name_or_path:
        from ..models.assistant import digest_of, read_assistant  # numpy is slow to import

        written = written_names(settings.model_dump(), model)
        require_inputs_apart({FLAG: location}, open_store(settings.output_dir), written, "--output_dir")
        adapters = read_assistant(location, model, cache_folder(settings.work_dir))
        return digest_of(adapters), sum(adapter.down.size + adapter.up.size for adapter in adapters.values())
    if model.spec.is_distilled(model):
        log.warning(
            "%s is distilled to draw in a few steps, and training wears that away. Name an assistant LoRA as %s, or "
            "train a LoRA on the model that it was distilled from, with this one as --preview_model_name_or_path.",
            *(model.source, FLAG),
        )
    return None, 0


def check_twin(settings: Settings, model: Model) -> None:
    if location := settings.preview_model_name_or_path:
        if settings.method != "lora" or not settings.validation_prompt:
            raise BadInput("--preview_model_name_or_path previews a LoRA. It needs --rank and a --validation_prompt.")
        open_twin(location, model, cache_folder(settings.work_dir), weights=False)
