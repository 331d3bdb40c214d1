"""What a text encoder is given: a prompt and, in the families whose encoder sees them, an edit's references."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from .. import data
from ..data import Photo, View
from ..job import Job


@dataclass(frozen=True)
class EncoderInput:
    prompt: str
    references: tuple[View, ...] = ()

    @classmethod
    def of_edit(cls, prompt: str, references: Sequence[Photo], flip: bool, job: Job) -> "EncoderInput":
        """Always the references' middle, so that a caption is encoded once and not for every crop and size."""
        views = data.reference_views(references, job.settings, job.model.multiple)
        return cls(prompt, tuple(replace(view, flip=flip) for view in views))

    @property
    def key(self) -> str:
        return repr((self.prompt, [view.key for view in self.references])) if self.references else self.prompt


def of_edits(job: Job) -> Iterator[EncoderInput]:
    """All that training and pictures can ask for."""
    settings = job.settings
    for prompt in (*settings.validation_prompt, *settings.export_prompt, ""):
        yield EncoderInput.of_edit(prompt, job.preview_references, False, job)
    for subject in job.subjects:
        for photo in subject.photos:
            texts = data.prompts([subject.model_copy(update={"photos": (photo,), "held_out": ()})], settings)
            for flip in (False, True) if settings.random_flip else (False,):
                yield from (EncoderInput.of_edit(text, photo.references, flip, job) for text in texts)
        for photo in subject.held_out:
            yield EncoderInput.of_edit(photo.caption or "", photo.references, False, job)
