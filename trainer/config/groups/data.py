import re
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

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


class DataSettings(Group):
    """Photos and prompts"""

    instance_data_dir: str | None = None
    """The folder or s3:// URL with photos of the subject. Required, unless --subjects or --dataset_name is given."""
    instance_prompt: str | None = None
    """The prompt that names the subject, such as "a photo of sks dog". Required, unless every photo has a caption."""
    subjects: tuple[SubjectSettings, ...] = ()
    """Several subjects, as a list in the config or in a YAML or JSON file. Each has an instance_data_dir, and may have
    its own instance_prompt, class_prompt, class_data_dir, mask_data_dir and a weight for its loss."""
    dataset_name: str | None = None
    """A dataset of photos on the Hub, in a folder or in a bucket. Its captions are used only with --caption_column."""
    dataset_config_name: str | None = None
    """Which of the dataset's configurations to use."""
    image_column: str = "image"
    """The column of a Parquet dataset that holds the photos."""
    caption_column: str | None = None
    """The column of the dataset or metadata file that holds captions (default: text, caption or prompt)."""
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
    repeats: PositiveInt = 1
    """How many passes over the photos count as one epoch."""
    resolution: PositiveInt = 512
    """The side of the training pictures in pixels (default: the model's own)."""
    use_aspect_ratio_buckets: bool = False
    """Keep each photo's shape, at about the area of --resolution squared, instead of cropping it to a square."""
    aspect_ratio_buckets: str | None = None
    """The only sizes to train at, as "height,width;height,width". Turns on --use_aspect_ratio_buckets."""
    center_crop: bool = False
    """Crop photos in the middle, not at random."""
    random_flip: bool = False
    """Mirror photos at random."""
    image_interpolation_mode: Interpolation = "lanczos"
    """The filter that resizes photos."""

    @field_validator("aspect_ratio_buckets")
    @classmethod
    def _buckets_are_sizes(cls, text: str | None) -> str | None:
        size = r"[1-9]\d{0,4},[1-9]\d{0,4}"
        if text is not None and not re.fullmatch(f"{size}(;{size})*", text := text.replace(" ", "").rstrip(";")):
            raise ValueError('write each height and width as in "1024,1024;768,1360"')
        return text

    @model_validator(mode="after")
    def _subjects_are_complete(self) -> Self:
        sources = [f"--{name}" for name in ("instance_data_dir", "subjects", "dataset_name") if getattr(self, name)]
        if len(sources) > 1:
            raise ValueError(f"{' and '.join(sources)} each say where the photos are. Keep one")
        if not sources:
            raise ValueError("--instance_data_dir is missing. It names the folder or s3:// URL with your photos")
        for subject in self.each_subject() if self.with_prior_preservation else ():
            if missing := [f"--{name}" for name in ("class_prompt", "class_data_dir") if not getattr(subject, name)]:
                whose = f" for {subject.instance_data_dir}" if self.subjects else ""
                raise ValueError(f"--with_prior_preservation needs {' and '.join(missing)}{whose}")
        return self

    def each_subject(self) -> list[SubjectSettings]:
        """The subjects, whichever way they were given."""
        shared = self.model_dump(include={"instance_prompt", "class_prompt", "class_data_dir", "mask_data_dir"})
        shared["instance_data_dir"] = self.instance_data_dir or self.dataset_name
        entries = [subject.model_dump(exclude_none=True) for subject in self.subjects] or [{}]
        return [SubjectSettings(**shared | entry) for entry in entries]

    def listed_buckets(self) -> list[tuple[int, int]]:
        """The widths and heights in `aspect_ratio_buckets`."""
        sizes = re.findall(r"(\d+),(\d+)", self.aspect_ratio_buckets or "")
        return [(int(width), int(height)) for height, width in sizes]
