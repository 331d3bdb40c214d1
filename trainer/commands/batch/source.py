"""Where a batch's runs come from: one file, or a folder or bucket prefix of files that may still be growing."""

from pathlib import Path

from ...base.errors import BadInput
from ...base.storage import is_remote, local_copy
from ...base.storage.many import open_one_of_many
from ...base.storage.scratch import cache_folder
from ...config.choices import Choices
from ...models.pushing import repository
from ...parsing.runs import Run, read_runs
from ...plan.reuse import OUTSIDE_THE_ENGINE

SUFFIXES = (".yaml", ".yml", ".json")
LOADED = (
    *("pretrained_model_name_or_path", "revision", "variant", "base_pipeline", "pretrained_vae_model_name_or_path"),
    *("mixed_precision", "fp8_base", "fp8_matmul", "method", "train_text_encoder", "zero_stage", "gpu_memory"),
    *("base_precision", "offload_param_device", "host_memory", "assistant_lora_name_or_path"),
)
"""What decides the frozen weights that a worker holds."""
COMPILED = ("resolution", "smaller_resolutions", "train_batch_size", "rank")


class RunSource:
    def __init__(self, location: str, shared: Choices) -> None:
        self.location, self._shared = location, shared
        if is_remote(location) and location.endswith(SUFFIXES):
            raise BadInput(f"{location} is a file. In a bucket, name the prefix that holds the config files.")
        self.is_file = not is_remote(location) and not Path(location).expanduser().is_dir()
        self.name = Path(location).stem if self.is_file else Path(location).resolve().name
        self._files: dict[Path, tuple[object, list[Run]]] = {}

    def read(self) -> list[Run]:
        """Every run that there is now, in an order that needs few reloads. A file is parsed once for each change."""
        if self.is_file:
            return self._read_file(Path(self.location).expanduser())
        work_dir = self._shared["work_dir"].path() if "work_dir" in self._shared else None
        folder = local_copy(self.location, cache_folder(work_dir), _is_config)
        files = sorted(file for file in folder.iterdir() if _is_config(file.name) and file.is_file())
        return _in_order(_without_clashes([run for file in files for run in self._read_member(file)]))

    def _read_file(self, file: Path) -> list[Run]:
        if file not in self._files:
            runs = read_runs(file, self._shared)
            for run, checked in zip(runs, _without_clashes(runs), strict=True):
                if checked is not run:
                    raise BadInput(f"{run.name}: {checked.refusal}")
            self._files[file] = None, _in_order(runs)
        return self._files[file][1]

    def _read_member(self, file: Path) -> list[Run]:
        try:
            version = (stat := file.stat()).st_mtime_ns, stat.st_size
        except FileNotFoundError:
            return []
        if self._files.get(file, (None,))[0] != version:
            try:
                runs = read_runs(file, self._shared)
            except BadInput as error:
                runs = [Run(file.name, None, None, str(error))]
            self._files[file] = version, runs
        return self._files[file][1]


def _is_config(key: str) -> bool:
    return key.endswith(SUFFIXES) and "/" not in key and not key.startswith(".")


def _without_clashes(runs: list[Run]) -> list[Run]:
    """An output, or a repository on the Hub, is the first run's that names it."""
    owners: dict[str, Run] = {}

    def checked(run: Run) -> Run:
        if not run.output_dir:
            return run
        try:
            places = {open_one_of_many(run.output_dir).url(): (run.output_dir, "output", "output_dir")}
        except BadInput as error:
            return Run(run.name, None, None, str(error))
        if run.settings and run.settings.push_to_hub:
            places[repository(run.settings)] = repository(run.settings), "Hub repository", "hub_model_id"
        for key, (name, kind, setting) in places.items():
            if (owner := owners.setdefault(key, run)) is not run:
                advice = f"Give each its own: {setting} may name a setting, as in out/dog-{{learning_rate}}."
                return Run(run.name, None, None, f"{name} is already the {kind} of {owner.name}. {advice}")
        return run

    return [checked(run) for run in runs]


def _in_order(runs: list[Run]) -> list[Run]:
    """As written, except that a run moves up to the first with its base, then its shapes, then its engine."""
    first: dict[tuple[object, ...], int] = {}

    def place(run: Run) -> list[int]:
        base, shapes = (tuple(getattr(run.settings, name, None) for name in names) for names in (LOADED, COMPILED))
        engine = run.settings and run.settings.model_dump_json(exclude=OUTSIDE_THE_ENGINE)
        return [first.setdefault(key, len(first)) for key in ((base,), (base, shapes), (base, shapes, engine))]

    return sorted(runs, key=place)
