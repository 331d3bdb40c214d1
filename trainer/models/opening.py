"""From what the user named to a checked `Model`: download what is needed, convert what is not a diffusers folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..config import Settings
from ..errors import BadInput, Failure
from . import cache, layout, single_file
from .checks import check_configs, check_model, identify
from .headers import TensorInfo
from .model import Model
from .patchwork import Patchwork
from .sources import Folder, Source, locate

log = logging.getLogger(__name__)


def open_model(settings: Settings, cache_dir: Path, *, weights: bool = True) -> Model:
    """Without `weights`, remote and converted files end after their headers: enough to plan, and not to train."""
    if settings.export_single_file and settings.method == "lora":
        raise BadInput("--export_single_file is for full fine-tunes. A LoRA is one file anyway: leave the flag out.")
    if settings.pretrained_lora_name_or_path and settings.method != "lora":
        raise BadInput("--pretrained_lora_name_or_path continues a LoRA, so it cannot go with --method full.")
    opener = Opener(cache_dir.absolute(), settings.variant, weights, extras=settings.method == "full")
    model = opener.open(
        settings.pretrained_model_name_or_path,
        revision=settings.revision,
        base_pipeline=settings.base_pipeline,
        vae=settings.pretrained_vae_model_name_or_path,
    )
    if not settings.pretrained_lora_name_or_path:
        return model
    from .lora import open_lora  # numpy is slow to import

    with _file_errors():
        return model.model_copy(update={"lora": open_lora(settings, model, opener.cache_dir)})


@contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise BadInput(f"No permission for {error.filename}. Check its owner and mode.") from None
    except OSError as error:
        raise Failure(f"Could not prepare the model: {error}. --work_dir chooses the disk for its copies.") from error


@dataclass(frozen=True)
class Opener:
    cache_dir: Path
    variant: str | None = None
    weights: bool = True
    extras: bool = True
    """Also bring what training does without and a whole pipeline includes, such as a safety checker."""

    @_file_errors()
    def open(
        self, location: str, *, revision: str | None = None, base_pipeline: str | None = None, vae: str | None = None
    ) -> Model:
        source = pipeline = locate(location, self.cache_dir, revision)
        tensors = None
        if source.file or layout.INDEX not in source.files_in():
            tensors = self._read_single_file(source)
            base_pipeline = base_pipeline or single_file.usual_pipeline(tensors, location)
            log.info("%s is a single file: taking configs and tokenizers from %s", location, base_pipeline)
            pipeline = locate(base_pipeline, self.cache_dir)
            if layout.INDEX not in pipeline.files_in():
                raise pipeline.lacks(f"has no {layout.INDEX}. --base_pipeline must be a whole diffusers model.")
        elif base_pipeline:
            raise BadInput(f"--base_pipeline is for single files, and {location} is a whole pipeline. Leave it out.")

        entries = {layout.INDEX: pipeline.fetch([layout.INDEX]) / layout.INDEX}
        index = layout.read_json(entries[layout.INDEX])
        row, listed = identify(index, pipeline.label), layout.listed_components(index)
        extras = [name for name in listed if name not in row.components and layout.is_whole(pipeline.files_in(name))]
        components = [*row.components, *(extras if self.extras else [])]
        self._check_variant(pipeline, row.denoiser)
        # Configs come first, so that a model that cannot be trained is refused before its weights are downloaded.
        paths = [f"{name}/{file}" for name in components for file in pipeline.files_in(name)]
        root = pipeline.fetch([layout.INDEX, *filter(layout.is_description, paths)])
        outline = Model(path=root, source=pipeline.label, family=row.family)
        if absent := [name for name in row.components if not pipeline.files_in(name)]:
            raise pipeline.lacks(f"has no {absent[0]}/ folder. Download or copy the whole model.")
        check_configs(outline)

        if tensors is not None:
            entries |= self._unpack(tensors, location, pipeline, outline)
        else:
            entries |= {name: pipeline.fetch([name]) / name for name in filter(layout.is_notice, pipeline.files_in())}
        if vae:
            entries["vae"] = self._other_vae(locate(vae, self.cache_dir), pipeline, outline)
        for name in components:
            if name not in entries:
                entries[name] = self._component(pipeline, name, layout.weights_stem(listed[name][0]))

        model = Model(
            path=cache.assemble(entries, self.cache_dir), source=location, family=row.family, variant=self.variant
        )
        check_model(model)
        return model

    def _read_single_file(self, source: Source) -> dict[str, TensorInfo]:
        if not source.file and "config.json" in source.files_in():
            raise BadInput(
                f"{source.label} is one component of a model. Name the pipeline, which has a {layout.INDEX}."
            )
        path = source.only_file(f"model: neither a {layout.INDEX} nor a .safetensors file")
        single_file.check_kind(source.tensors([path], weights=False), source.label)
        return source.tensors([path], weights=self.weights)

    def _check_variant(self, pipeline: Source, denoiser: str) -> None:
        found = {layout.variant_of(name) for name in pipeline.files_in(denoiser)}
        if self.variant and self.variant not in found:
            others = ", ".join(sorted(filter(None, found))) or "none"
            raise pipeline.lacks(f"has no {self.variant} variant (it has: {others}). Leave --variant out.")

    def _weight_paths(self, source: Source, folder: str) -> list[str]:
        names = layout.weight_files(source.files_in(folder), self.variant)
        if not names:
            raise source.lacks(f"has no weights in {folder}/. Download or copy the whole model.")
        if len(names) < (count := layout.shard_count(names[0])):
            raise source.lacks(f"has only {len(names)} of the {count} files of {folder}/. Download the rest.")
        return [_join(folder, name) for name in names]

    def _component(self, source: Source, folder: str, stem: str) -> Path:
        names = source.files_in(folder)
        paths = self._weight_paths(source, folder) if "config.json" in names and _has_weights(folder) else []
        in_place = self.weights or isinstance(source, Folder)
        if not paths or (in_place and paths[0].endswith(".safetensors")):
            root = source.fetch(_join(folder, name) for name in layout.needed_files(names, self.variant))
            source.tensors(paths, weights=self.weights)
            return root / folder
        configs = source.fetch(_join(folder, name) for name in filter(layout.is_description, names)) / folder
        tensors = {name: Patchwork.of(info) for name, info in source.tensors(paths, weights=self.weights).items()}
        return cache.convert(configs, stem, tensors, self.cache_dir, weights=self.weights)

    def _unpack(self, tensors: dict[str, TensorInfo], label: str, pipeline: Source, outline: Model) -> dict[str, Path]:
        """The folders of those components that a single file holds."""
        folders = {}
        for name, section in single_file.sections(outline.family, outline.config(outline.denoiser)).items():
            wanted = pipeline.tensors(self._weight_paths(pipeline, name), weights=False)
            try:
                extracted = single_file.extract(tensors, section, wanted, outline.config(name), label)
                if name == outline.denoiser:
                    single_file.check_nothing_left(tensors, extracted or {}, label)
                    if not extracted:
                        raise BadInput(f"{label} holds no {name}.")
            except BadInput as error:
                if name == outline.denoiser:
                    raise BadInput(f"{error} It is not like {pipeline.label}: see --base_pipeline.") from None
                log.warning("%s Using the %s of %s instead.", error, name, pipeline.label)
                continue
            if extracted:
                stem = layout.weights_stem(layout.listed_components(outline.index)[name][0])
                folders[name] = cache.convert(
                    outline.folder(name), stem, extracted, self.cache_dir, weights=self.weights
                )
        if changes := single_file.scheduler_changes(tensors):
            folders["scheduler"] = cache.amend(
                outline.folder("scheduler") / "scheduler_config.json", changes, self.cache_dir
            )
        return folders

    def _other_vae(self, source: Source, pipeline: Source, outline: Model) -> Path:
        stem = layout.weights_stem("diffusers")
        for folder in () if source.file else ("vae", ""):
            if "config.json" in source.files_in(folder):
                return self._component(source, folder, stem)
        tensors = source.tensors([source.only_file("VAE")], weights=self.weights)
        wanted = pipeline.tensors(self._weight_paths(pipeline, "vae"), weights=False)
        extracted = single_file.extract(tensors, single_file.BARE_VAE, wanted, outline.config("vae"), source.label)
        if not extracted:
            raise BadInput(f"{source.label} holds no VAE.")
        return cache.convert(outline.folder("vae"), stem, extracted, self.cache_dir, weights=self.weights)


def _has_weights(component: str) -> bool:
    return not component.startswith(("tokenizer", "scheduler"))


def _join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name
