"""Check everything that can be checked without a GPU, and settle every open setting."""

import logging

from ..base.errors import BadInput
from ..base.memory import free_memory
from ..base.storage import is_remote, open_store, work_folders
from ..base.storage.clashes import require_inputs_apart
from ..base.storage.scratch import human_size, is_in_ram
from ..cluster.placement import Placement
from ..config import Settings
from ..data import (
    Dataset,
    epoch_length,
    gather_subjects,
    preview_references,
    prompts,
    warn_of_long_prompts,
    with_trigger_in_prompts,
)
from ..job import Job, Layout
from ..models import Model, open_model
from ..models.pushing import check_push
from ..models.staging import model_inputs
from ..state.output import output_folder
from ..state.ownership import written_names
from .batch_sizes import with_accumulation, with_larger_batches
from .checks import check_settings
from .continuing import continued_layout, continuing, continuing_if_in_reach, last_step
from .distilled import check_assistant
from .hardware import Hardware
from .layouts import as_settings
from .memory import GIB, Footprint
from .unused import warn_of_unused_caption_settings, warn_of_unused_cluster_settings, warn_of_unused_crop
from .workload import Workload

log = logging.getLogger(__name__)


def prepare(settings: Settings, placement: Placement, *, weights: bool = True) -> Job:
    """Without `weights`, as for `plan`, a remote model's are not fetched; GPUs and output may be elsewhere."""
    work_dir, cache_dir = work_folders(settings.work_dir, settings.output_dir)
    hardware = Hardware.find(settings, placement, described=not weights)
    asks_to_fall_back = settings.fall_back_to_pipeline  # which a run of the first release does unasked
    settings, resumed = continuing(settings) if weights else continuing_if_in_reach(settings)
    if weights and placement.node_rank == 0:
        check_push(settings)
    # First with no weights, so that a mistake does not wait for a download.
    model = open_model(settings, cache_dir, weights=False)
    settings = _with_defaults(settings, model, hardware)
    check_settings(settings, model, hardware)
    assistant_digest, assistant_size = check_assistant(settings, model)
    if asks_to_fall_back and not model.is_single_file:
        log.warning("--fall_back_to_pipeline has no effect on a whole pipeline.")
    warn_of_unused_cluster_settings(settings, placement, hardware)
    if settings.kernel_cache:
        open_store(settings.kernel_cache)  # refuses what is no location, before a worker starts
    written = written_names(settings.model_dump(), model)
    require_inputs_apart(model_inputs(settings), open_store(settings.output_dir), written, "--output_dir")

    subjects = gather_subjects(settings, cache_dir, model.multiple)
    settings = with_trigger_in_prompts(settings, subjects)
    warn_of_unused_caption_settings(settings, subjects)
    sizes = Dataset(subjects, settings, model.multiple).sizes
    warn_of_unused_crop(settings, subjects, sizes)
    if model.largest_side and max(map(max, sizes)) > model.largest_side:
        raise BadInput(f"{model.source} takes pictures of up to {model.largest_side} px a side. Lower --resolution.")
    asked, settings = settings, with_accumulation(settings, placement.world_size)
    if settings.given("max_train_steps"):  # so that what is stored says which of the two set the run's length
        settings = settings.replace(num_train_epochs=None)
    elif epochs := settings.num_train_epochs:
        batch = settings.train_batch_size * settings.gradient_accumulation_steps * placement.world_size
        settings = settings.replace(max_train_steps=last_step(epochs, epoch_length(subjects, settings), batch, resumed))

    for tokenizer in model.spec.tokenizers:
        texts = [*prompts(subjects, settings), *settings.validation_prompt, *settings.export_prompt]
        warn_of_long_prompts(texts, model.folder(tokenizer), settings.max_sequence_length)

    work = Workload.of(model, settings, subjects, sizes, assistant_size)
    layout, settings = continued_layout(resumed, work, settings, hardware)
    _announce_trades(layout, settings)
    _announce_offloading(layout, work, settings, hardware)
    job = Job(
        settings=settings.replace(**as_settings(layout)),
        model=open_model(settings, cache_dir) if weights else model,
        assistant_digest=assistant_digest,
        assistant_size=assistant_size,
        subjects=subjects,
        preview_references=preview_references(settings, subjects, cache_dir),
        layout=layout,
        nodes=placement.nodes,
        world_size=placement.world_size,
        work_dir=work_dir,
        cache_dir=cache_dir,
    )
    if weights:
        _announce_files_in_ram(job, Footprint.of(work, settings, layout, hardware.ranks), placement.nproc_per_node)
    return with_larger_batches(job, asked, hardware, resumed)


def _with_defaults(settings: Settings, model: Model, hardware: Hardware) -> Settings:
    defaults = model.defaults(settings.method) | {"mixed_precision": hardware.precision}
    if settings.num_train_epochs:
        del defaults["max_train_steps"]
    if settings.optimizer == "prodigy":
        defaults["learning_rate"] = 1.0
    if settings.reference_data_dir:  # the scores are of a subject's likeness and variety, and would misjudge an edit
        defaults |= {"dino_model": "none", "clip_model": "none"}
    if settings.method == "full":
        defaults.pop("rank", None)
    if settings.offload_param_device == "cpu" and settings.zero_stage in (1, 2):
        log.info("--offload_param_device has no effect at ZeRO stage %s, so the weights stay put.", settings.zero_stage)
        settings = settings.replace(offload_param_device="none")
    return settings.with_defaults(**defaults)


def _announce_trades(layout: Layout, settings: Settings) -> None:
    trades = {
        "use_8bit_adam": "AdamW's moments are kept in 8 bits",
        "stochastic_rounding": "the trained weights are kept in bf16 alone, rounded at random",
        "fp8_base": f"the frozen base is stored in {layout.frozen_codec}",
    }
    made = as_settings(layout) | {"fp8_base": layout.frozen_codec and settings.base_precision == "auto"}
    for name, trade in trades.items():
        if made[name] and not settings.given(name):
            log.warning("To fit the GPU, %s. This changes the result slightly; --no_%s forbids it.", trade, name)


def _announce_offloading(layout: Layout, work: Workload, settings: Settings, hardware: Hardware) -> None:
    asked = settings.offload_optimizer_device == "cpu", settings.offload_param_device == "cpu"
    host = Footprint.of(work, settings, layout, hardware.ranks).host
    instead = "" if work.frozen else " A LoRA (--rank 16) needs far less."
    if (layout.offload_optimizer, layout.offload_parameters) != asked and not layout.streams:
        slowly = "To fit the GPU, each rank offloads to %.0f GiB of host memory, and steps are several times slower.%s"
        log.warning(slowly, host / GIB, instead)
    if host > hardware.installed_memory:
        killed = "Each rank needs %.0f GiB of host memory and this node has %.0f for it, so expect it to be killed.%s"
        log.warning(killed, host / GIB, hardware.installed_memory / GIB, instead)


def _announce_files_in_ram(job: Job, footprint: Footprint, workers: int) -> None:
    """Each download has had to fit by itself. This adds what is still to come: checkpoints, and the workers."""
    files = {info.file for name in job.model.spec.networks for info in job.model.tensors(name).values()}
    held = sum(file.stat().st_size for file in files if is_in_ram(file))
    places = [f"the model takes {human_size(held)} (move it, or set HF_HOME and --work_dir)"] if held else []
    checkpoints = 0.0
    if is_in_ram(folder := output_folder(job)):
        if is_remote(job.settings.output_dir):
            checkpoints, flag = footprint.checkpoint * workers / job.world_size, "--work_dir"
        else:  # the oldest is removed once the next is complete
            checkpoints, flag = footprint.checkpoint * (job.settings.checkpoints_total_limit + 1), "--output_dir"
        places.append(f"checkpoints will take {human_size(checkpoints)} in {folder} (set {flag})")
    if places and (needed := checkpoints + workers * footprint.host) > (free := free_memory()):
        log.warning(
            "Files in RAM (tmpfs) count against the job's memory: %s. With its workers this node needs %s more and has "
            "%s, so expect it to be killed. Use a disk, or ask for more memory.",
            *(", and ".join(places), human_size(needed), human_size(free)),
        )
