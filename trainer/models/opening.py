"""From what the user named to a checked `Model`: download what is needed, convert what is not a diffusers folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base.errors import BadInput, Failure
from ..config import Settings
from ..families import SPECS
from ..families.naming import Section
from . import cache, fp8, layout, prediction, single_file
from .checks import check_configs, check_model, check_settings, identify
from .headers import TensorInfo
from .lazy import LazyTensor
from .model import Model
from .modular import as_classic
from .sources import Folder, Source, locate

log = logging.getLogger(__name__)


def open_model(settings: Settings, cache_dir: Path, *, weights: bool = True) -> Model:
    """Without `weights`, remote and converted files end after their headers: enough to plan, and not to train."""
    check_settings(settings)
    extras, fall_back = settings.method == "full", settings.fall_back_to_pipeline
    opener = Opener(cache_dir.absolute(), settings.variant, weights, extras, fall_back)
    model = opener.open(
        settings.pretrained_model_name_or_path,
        revision=settings.revision,
        base_pipeline=settings.base_pipeline,
        vae=settings.pretrained_vae_model_name_or_path,
        prediction_type=settings.prediction_type,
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
    fall_back: bool = False

    @_file_errors()
    def open(
        self,
        location: str,
        *,
        revision: str | None = None,
        base_pipeline: str | None = None,
        vae: str | None = None,
        prediction_type: str | None = None,
    ) -> Model:
        source = self._locate(location, revision)
        changes: dict[str, Any] = {}
        overruled = None
        if is_single_file := bool(source.file) or layout.INDEX not in source.files_in():
            tensors, metadata = self._read_single_file(source)
            changes = prediction.scheduler_changes(tensors, metadata)
            pipeline = self._locate(base_pipeline or single_file.usual_pipeline(tensors, location))
            self._tell(
                logging.INFO, f"{location} is a single file: taking configs and tokenizers from {pipeline.label}"
            )
            outline = self._outline(pipeline)
            overruled = None if prediction_type else prediction.overruled(tensors, metadata, outline)
            components = list(outline.spec.components)
            entries = self._unpack(tensors, location, pipeline, outline, with_vae=not vae)
        elif base_pipeline:
            raise BadInput(f"--base_pipeline is for single files, and {location} is a whole pipeline. Leave it out.")
        else:
            pipeline, outline = source, self._outline(source)
            components = [*outline.spec.components, *self._extras(source, outline)]
            entries = {name: source.fetch([name]) / name for name in filter(layout.is_notice, source.files_in())}

        entries |= self._other_scheduler(outline, changes, prediction_type)
        if vae:
            entries["vae"] = self._other_vae(locate(vae, self.cache_dir), pipeline, outline)
        for name in components:
            entries[name] = entries.get(name) or self._component(pipeline, name, outline.weights_stem(name))
        path = cache.assemble(entries | {layout.INDEX: outline.path / layout.INDEX}, self.cache_dir)
        model = Model(
            path=path,
            source=location,
            family=outline.family,
            variant=self.variant,
            is_single_file=is_single_file,
            overruled_prediction=overruled,
        )
        check_model(model)
        return model

    def _locate(self, location: str, revision: str | None = None) -> Source:
        return as_classic(locate(location, self.cache_dir, revision), self.cache_dir)

    def _outline(self, pipeline: Source) -> Model:
        """The pipeline's configs alone, so that what cannot be trained is refused before its weights are downloaded."""
        if layout.INDEX not in pipeline.files_in():
            raise pipeline.lacks(f"has no {layout.INDEX}. --base_pipeline must be a whole diffusers model.")
        family = identify(layout.read_json(pipeline.fetch([layout.INDEX]) / layout.INDEX), pipeline.label)
        files = {component: pipeline.files_in(component) for component in SPECS[family].components}
        if absent := [component for component, names in files.items() if not names]:
            raise pipeline.lacks(f"has no {absent[0]}/ folder. Download or copy the whole model.")
        variants = {variant for names in files.values() for variant in map(layout.variant_of, names) if variant}
        if self.variant and self.variant not in variants:
            others = ", ".join(sorted(variants)) or "none"
            raise pipeline.lacks(f"has no {self.variant} variant (it has: {others}). Leave --variant out.")

        configs = [
            f"{folder}/{name}" for folder, names in files.items() for name in filter(layout.is_description, names)
        ]
        outline = Model(path=pipeline.fetch([layout.INDEX, *configs]), source=pipeline.label, family=family)
        check_configs(outline)
        return outline

    def _extras(self, pipeline: Source, outline: Model) -> list[str]:
        optional = [name for name in layout.listed_components(outline.index) if name not in outline.spec.components]
        return [name for name in optional if self.extras and layout.is_whole(pipeline.files_in(name))]

    def _tell(self, level: int, message: str) -> None:
        """`train` opens a model twice, first without its weights."""
        log.log(level if self.weights else logging.DEBUG, "%s", message)

    def _read_single_file(self, source: Source) -> tuple[dict[str, TensorInfo], dict[str, str]]:
        if not source.file and "config.json" in source.files_in():
            raise BadInput(
                f"{source.label} is one component of a model. Name the pipeline, which has a {layout.INDEX}."
            )
        path = source.only_file(f"model: neither a {layout.INDEX} nor a .safetensors file")
        single_file.check_kind(fp8.widened(source.tensors([path], weights=False)), source.label)
        return source.tensors([path], weights=self.weights), source.metadata(path)

    def _weight_paths(self, source: Source, folder: str) -> list[str]:
        names = layout.weight_files(source.files_in(folder), self.variant)
        if not names:
            raise source.lacks(f"has no weights in {folder}/. Download or copy the whole model.")
        if len(names) < (count := layout.shard_count(names[0])):
            raise source.lacks(f"has only {len(names)} of the {count} files of {folder}/. Download the rest.")
        if count > 1 and not layout.shard_indexes(names[0]).intersection(source.files_in(folder)):
            raise source.lacks(f"has no index.json for the files of {folder}/. Download or copy the whole model.")
        return [_join(folder, name) for name in names]

    def _component(self, source: Source, folder: str, stem: str) -> Path:
        names = source.files_in(folder)
        paths = self._weight_paths(source, folder) if "config.json" in names and _has_weights(folder) else []
        in_place = self.weights or isinstance(source, Folder)
        if not paths or (in_place and paths[0].endswith(".safetensors")):
            root = source.fetch(_join(folder, name) for name in layout.needed_files(names, self.variant))
            source.tensors(paths, weights=self.weights)  # refuses damaged files
            return root / folder
        configs = source.fetch(_join(folder, name) for name in filter(layout.is_description, names)) / folder
        tensors = {name: LazyTensor.of(info) for name, info in source.tensors(paths, weights=self.weights).items()}
        return self._convert(configs, stem, tensors)

    def _unpack(
        self, tensors: dict[str, TensorInfo], label: str, pipeline: Source, outline: Model, *, with_vae: bool
    ) -> dict[str, Path]:
        """The folders of those components that a single file holds. The pipeline's stand in only for absent ones."""
        sections = outline.spec.sections(outline.config(outline.denoiser))
        if not self.fall_back and (bundled := single_file.language_model(tensors)):
            sections = dict.fromkeys(outline.text_encoders, bundled) | sections
        wide, folders = fp8.widened(tensors), {}
        for name, section in sections.items():
            if name == "vae" and not with_vae:
                continue
            readable = tensors if self.fall_back and name != outline.denoiser else wide
            if extracted := self._extract(readable, label, name, section, pipeline, outline):
                folders[name] = self._convert(outline.folder(name), outline.weights_stem(name), extracted)
                if any(isinstance(made.pieces[0], fp8.Widened) for made in extracted.values()):
                    self._tell(logging.INFO, f"The {name} in {label} is in fp8, and is read as bf16.")

        if stray := single_file.stray_text_encoder(tensors, sections.values()):
            for name in [name for name in outline.text_encoders if name not in folders]:
                self._unreadable(f"{label} has {stray}, for which there is no place.", name, pipeline)
        return folders

    def _extract(
        self, tensors: dict[str, TensorInfo], label: str, name: str, section: Section, pipeline: Source, outline: Model
    ) -> dict[str, LazyTensor]:
        paths = self._weight_paths(pipeline, name)
        wanted = pipeline.tensors(paths, weights=False)
        # A language model's head and vision tower are never run, and bundles often leave them out.
        decoder = {key: info for key, info in wanted.items() if single_file.DECODER.match(key)}
        needed = decoder if decoder and name in outline.text_encoders else wanted
        try:
            extracted = single_file.extract(tensors, section, needed, outline.config(name), label)
            if name == outline.denoiser:
                single_file.check_denoiser(tensors, extracted, label)
        except BadInput as error:
            if name == outline.denoiser:
                raise BadInput(f"{error} It is not like {pipeline.label}: see --base_pipeline.") from None
            self._unreadable(str(error), name, pipeline)
            return {}
        if extracted and (rest := sorted(wanted.keys() - needed.keys())):
            stock = pipeline.tensors(paths, weights=self.weights)
            extracted |= {key: LazyTensor.of(stock[key]) for key in rest}
        return extracted

    def _unreadable(self, cause: str, name: str, pipeline: Source) -> None:
        if not self.fall_back:
            part, other = ("VAE", " or give --pretrained_vae_model_name_or_path,") if name == "vae" else (name, "")
            raise BadInput(
                f"{cause} Its {part} cannot be read: use another release of the model,{other} or add "
                f"--fall_back_to_pipeline to use that of {pipeline.label}."
            )
        self._tell(logging.WARNING, f"{cause} The {name} of {pipeline.label} is used instead.")

    def _other_scheduler(self, outline: Model, changes: dict[str, Any], prediction_type: str | None) -> dict[str, Path]:
        if outline.spec.objective != "diffusion":  # kohya writes a prediction type into flow models' headers too
            if prediction_type:
                raise BadInput(f"{outline.spec.title} is a flow model, and has no --prediction_type. Leave it out.")
            return {}
        changes = changes | ({"prediction_type": prediction_type} if prediction_type else {})
        if changes.items() <= ({"prediction_type": "epsilon"} | outline.config("scheduler")).items():
            return {}
        return {"scheduler": cache.amend(outline.config_file("scheduler"), changes, self.cache_dir)}

    def _other_vae(self, source: Source, pipeline: Source, outline: Model) -> Path:
        stem = outline.weights_stem("vae")
        for folder in () if source.file else ("vae", ""):
            if "config.json" in source.files_in(folder):
                return self._component(source, folder, stem)
        if "vae" not in outline.spec.sections(outline.config(outline.denoiser)):
            raise BadInput(f"{outline.spec.title} takes another VAE only as a diffusers folder, not as {source.label}.")
        tensors = fp8.widened(source.tensors([source.only_file("VAE")], weights=self.weights))
        wanted = pipeline.tensors(self._weight_paths(pipeline, "vae"), weights=False)
        extracted = single_file.extract(tensors, single_file.BARE_VAE, wanted, outline.config("vae"), source.label)
        if not extracted:
            raise BadInput(f"{source.label} holds no VAE.")
        return self._convert(outline.folder("vae"), stem, extracted)

    def _convert(self, configs: Path, stem: str, tensors: dict[str, LazyTensor]) -> Path:
        return cache.convert(configs, stem, tensors, self.cache_dir, weights=self.weights)


def _has_weights(component: str) -> bool:
    return not component.startswith(("tokenizer", "scheduler"))


def _join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name
