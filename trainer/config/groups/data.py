from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from . import Group

Interpolation = Literal["lanczos", "bicubic", "bilinear", "hamming", "box", "nearest"]


class SubjectSettings(Group):
    """One entry of `subjects`. What it leaves out is taken from the setting of the same name."""

    instance_data_dir: Annotated[str, Field(min_length=1)]
    instance_prompt: str | None = None
    class_prompt: str | None = None
    class_data_dir: str | None = None
    mask_data_dir: str | None = None
    weight: PositiveFloat = 1.0

    @model_validator(mode="before")
    @classmethod
    def _either_spelling(cls, values: Any) -> Any:
        return {key.replace("-", "_"): value for key, value in values.items()} if isinstance(values, dict) else values


class DataSettings(Group):
    """Photos and prompts"""

    instance_data_dir: str | None = None
    """The folder or s3:// URL with photos of the subject. Required, unless --subjects is given."""
    instance_prompt: str | None = None
    """The prompt that names the subject, such as "a photo of sks dog". Required, unless every photo has a caption."""
    subjects: tuple[SubjectSettings, ...] = ()
    """Several subjects, as a list in the config or in a YAML or JSON file. Each has an instance_data_dir, and may have
    its own instance_prompt, class_prompt, class_data_dir, mask_data_dir and a weight for its loss."""
    caption_column: str | None = None
    """The column of metadata.jsonl or metadata.csv that holds captions (default: text, caption or prompt)."""
    caption_dropout: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of photos that are shown with an empty prompt."""
    masked_loss: bool = False
    """Learn only from the white parts of each photo's mask: NAME.mask.png beside it, or else its transparency."""
    mask_data_dir: str | None = None
    """A folder or s3:// URL of masks that are named like the photos. Turns on --masked_loss."""
    with_prior_preservation: bool = False
    """Also train on pictures of the subject's class, so that the model keeps its idea of that class."""
    class_prompt: str | None = None
    """The prompt for the class, such as "a photo of a dog"."""
    class_data_dir: str | None = None
    """Where class images are kept. Missing ones are generated, and reused by later runs."""
    num_class_images: PositiveInt = 100
    """How many class images to train on."""
    resolution: PositiveInt = 512
    """The side of the training pictures in pixels (default: the model's own)."""
    use_aspect_ratio_buckets: bool = False
    """Keep each photo's shape, at about the area of --resolution squared, instead of cropping it to a square."""
    center_crop: bool = False
    """Crop photos in the middle, not at random."""
    random_flip: bool = False
    """Mirror photos at random."""
    image_interpolation_mode: Interpolation = "lanczos"
    """The filter that resizes photos."""

    @model_validator(mode="after")
    def _subjects_are_complete(self) -> Self:
        if self.instance_data_dir and self.subjects:
            raise ValueError("Give --instance_data_dir or --subjects, not both")
        if not self.instance_data_dir and not self.subjects:
            raise ValueError("--instance_data_dir is missing. It names the folder or s3:// URL with your photos")
        for subject in self.each_subject() if self.with_prior_preservation else ():
            if missing := [f"--{name}" for name in ("class_prompt", "class_data_dir") if not getattr(subject, name)]:
                whose = f" for {subject.instance_data_dir}" if self.subjects else ""
                raise ValueError(f"--with_prior_preservation needs {' and '.join(missing)}{whose}")
        return self

    def each_subject(self) -> list[SubjectSettings]:
        """The subjects, whichever way they were given."""
        names = {"instance_data_dir", "instance_prompt", "class_prompt", "class_data_dir", "mask_data_dir"}
        shared = self.model_dump(include=names)
        entries = [subject.model_dump(exclude_none=True) for subject in self.subjects] or [{}]
        return [SubjectSettings(**shared | entry) for entry in entries]
