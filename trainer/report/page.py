"""report.html: one file with no script and no link to another, so that it can be mailed or opened from a bucket."""

from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from statistics import median

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from .. import __version__
from ..base.console import duration
from ..data import Photo, open_photo
from . import usage
from .charts import Chart, Series, chart
from .history import History, thumbnail
from .verdict import HELD_OUT_RULE, RULE, Preview

MOST_PHOTOS, MOST_STEPS, MOST_SEEDS = 12, 12, 4  # keep the page to a few megabytes

SCORES = {
    "subject_fidelity": ("Subject fidelity", "Likeness to the photos, by DINO. Higher is better."),
    "prompt_fidelity": ("Prompt fidelity", "Likeness to the prompt, by CLIP. Overfitting lowers it."),
    "variety": ("Variety", "How much one prompt's pictures differ."),
    "class_drift": ("Class drift", "Likeness of the plain class to the photos. It should stay level."),
    "fixed_noise_loss": ("Loss at fixed noise", "The same photos and noise each time, so steps compare."),
    "held_out_loss": ("Held-out loss", "On photos that are not trained on. Overfitting raises it."),
}
REACH = {"subject_fidelity": 0.2, "prompt_fidelity": 0.08, "variety": 0.2, "class_drift": 0.3}
CURVES = (  # title, note, noisy, {line: column of metrics.jsonl}
    ("Loss", "Mostly shows which noise levels were drawn.", True, {"subject": "instance_loss", "class": "prior_loss"}),
    ("Gradient norm", "Before clipping.", True, {"": "grad_norm"}),
    ("Learning rate", "", False, {"denoiser": "lr", "text encoder": "text_encoder_lr"}),
    ("Images per second", "Over all ranks.", True, {"": "images_per_second"}),
    ("GPU memory", "GiB on rank 0.", False, {"": "gpu_memory_gib"}),
)
DECODERS = 4

_jinja = Environment(  # one for the process, which so compiles the template once
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class Page:
    def __init__(self, history: History) -> None:
        self.history, self.job = history, history.job
        self._template = _jinja.get_template("report.html")

    def render(self) -> str:
        history, job = self.history, self.job
        verdict = history.verdict  # once, since an upload may end meanwhile
        best = verdict.recommended
        last_step = max(job.settings.max_train_steps, history.step)
        return self._template.render(
            history=history,
            job=job,
            settings=job.settings,
            verdict=verdict,
            rule=HELD_OUT_RULE if history.previews and history.previews[-1].held_out else RULE,
            version=__version__,
            now=datetime.now(UTC),
            name=usage.run_name(job),
            triggers=usage.trigger_phrases(job),
            last_step=last_step,
            facts=self._facts(),
            photos=self._photos,
            references=self._references,
            previews=self._previews(best),
            score_names={name: title for name, (title, _) in SCORES.items() if self._scores(name)},
            score_charts=self._score_charts(last_step),
            curves=self._curves(last_step),
            loading_code=usage.loading_code(job, usage.output_location(job)),
            sample_command=usage.sample_command(job),
            export_command=usage.export_command(job, best) if best else None,
            all_settings=sorted(job.settings.model_dump(mode="json", exclude_none=True).items()),
        )

    def _facts(self) -> dict[str, str]:
        history, attempt = self.history, self.history.attempts.rows[-1]
        facts = {"Step": f"{history.step:,} of {self.job.settings.max_train_steps:,}"}
        if seconds := [value for _, value in self._column("seconds")]:
            pace = median(seconds[-100:])
            facts["Training time"] = duration(sum(seconds))
            facts["Each step"] = f"{pace:.3g} s"
            if history.state == "running":
                facts["Time left"] = duration(pace * max(0, self.job.settings.max_train_steps - history.step))
        facts["Restarts"] = str(len(history.attempts.rows) - 1)
        facts["Hardware"] = f"{attempt['ranks']} × {attempt['device']}"
        return facts

    @cached_property
    def _photos(self) -> list[list[list[str]]]:
        """By subject and photo: its references, if any, and then itself."""
        if self.job.settings.forget_photos:
            return []
        with ThreadPoolExecutor(DECODERS) as decoders:  # the first step waits meanwhile
            return [
                list(decoders.map(lambda photo: _shown(*photo.references, photo), subject.photos[:MOST_PHOTOS]))
                for subject in self.job.subjects
            ]

    @cached_property
    def _references(self) -> list[str]:
        return [] if self.job.settings.forget_photos else _shown(*self.job.preview_references)

    def _previews(self, best: int | None) -> dict[str, list[tuple[Preview, list[str]]]]:
        """For each prompt, its pictures at each of the steps on show."""
        by_prompt: dict[str, list[tuple[Preview, list[str]]]] = {}
        for preview in self._chosen_previews(best):
            for prompt, names in preview.pictures.items():
                found = filter(None, map(self.history.find_thumbnail, names[:MOST_SEEDS]))
                by_prompt.setdefault(prompt, []).append((preview, [_inline(path.read_bytes()) for path in found]))
        return by_prompt

    def _chosen_previews(self, best: int | None) -> list[Preview]:
        """Evenly spread from the first to the last, with the recommended one."""
        previews = self.history.previews
        spread = {round(index * (len(previews) - 1) / (MOST_STEPS - 1)) for index in range(MOST_STEPS)}
        return [preview for index, preview in enumerate(previews) if index in spread or preview.step == best]

    def _score_charts(self, last_step: int) -> list[Chart]:
        charts = (
            chart(title, note, {"": self._scores(name)}, last_step, reach=REACH.get(name, 0.0))
            for name, (title, note) in SCORES.items()
        )
        return list(filter(None, charts))

    def _curves(self, last_step: int) -> list[Chart]:
        charts = []
        for title, note, noisy, columns in CURVES:
            series = {name: self._column(column) for name, column in columns.items()}
            used = {name: points for name, points in series.items() if any(value for _, value in points)}
            charts.append(chart(title, note, used, last_step, noisy=noisy))
        return list(filter(None, charts))

    def _scores(self, name: str) -> Series:
        return [(preview.step, preview.scores[name]) for preview in self.history.previews if name in preview.scores]

    def _column(self, name: str) -> Series:
        return [(row["step"], row[name]) for row in self.history.metrics.rows if row.get(name) is not None]


def _shown(*photos: Photo) -> list[str]:
    return [_inline(thumbnail(open_photo(photo.path))) for photo in photos]


def _inline(webp: bytes) -> str:
    return f"data:image/webp;base64,{b64encode(webp).decode()}"
