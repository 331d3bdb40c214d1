import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from . import Group

Interpolation = Literal["lanczos", "bicubic", "bilinear", "hamming", "box", "nearest"]
COLUMN = "column:"
SOURCES = ("instance_data_dir", "subjects", "dataset_name", "train_data_dir")


class SubjectSettings(Group):
    """One entry of `subjects`. What it leaves out is taken from the setting of the same name."""

    instance_data_dir: Annotated[str, Field(min_length=1)]
    instance_prompt: str | None = None
    class_prompt: str | None = None
    class_data_dir: str | None = None
    mask_data_dir: str | None = None
    weight: PositiveFloat = 1.0
    repeats: PositiveInt = 1
    """How often one pass over all subjects shows each of these photos. The setting of that name counts passes."""

    @model_serializer(mode="wrap")
    def _as_stored(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Entries are compared with those that a run stored, which may have no `repeats`."""
        return {name: value for name, value in serialise(self).items() if (name, value) != ("repeats", 1)}


class DataSettings(Group):
    """Photos and prompts"""

    instance_data_dir: str | None = None
    """The folder, zip or tar with photos of the subject, here or at an s3:// URL. Required, unless --subjects,
    --dataset_name or --train_data_dir is given."""
    instance_prompt: str | None = None
    """The prompt that names the subject, such as "a photo of sks dog". Required, unless every photo has a caption."""
    subjects: tuple[SubjectSettings, ...] = ()
    """Several subjects, as a list in the config or in a YAML or JSON file. Each has an instance_data_dir, and may have
    its own instance_prompt, class_prompt, class_data_dir, mask_data_dir, repeats and a weight for its loss."""
    train_data_dir: str | None = None
    """A folder of folders that are named as for kohya's scripts: "10_sks dog" is 10 repeats with the prompt "sks dog".
    Captions win over the name."""
    reg_data_dir: str | None = None
    """Class images in folders that are named as for kohya's scripts, such as "1_dog", or in one folder with
    --class_prompt. All are used, with their captions, and none is generated. Turns on --with_prior_preservation."""
    dataset_name: str | None = None
    """A dataset of photos on the Hub, in a folder or in a bucket. Its captions are used only with --caption_column."""
    dataset_config_name: str | None = None
    """Which of the dataset's configurations to use."""
    image_column: str = "image"
    """The column of a Parquet dataset that holds the photos."""
    caption_column: str | None = None
    """The column of the dataset or metadata file that holds captions (default: text, caption or prompt)."""
    caption_extension: str | None = None
    """The ending of the caption files beside the photos (default: .txt or .caption)."""
    caption_prefix: str | None = None
    """Words to put before every caption that lacks them, such as "sks dog,". Here and in captions, [trigger] stands
    for the instance prompt."""
    shuffle_caption: bool = False
    """Show the comma-separated parts of each caption in varying order."""
    keep_tokens: NonNegativeInt = 0
    """How many of a caption's first parts --shuffle_caption leaves in place."""
    caption_dropout: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of photos that are shown with an empty prompt."""
    masked_loss: bool = False
    """Learn only from the white parts of each photo's mask: NAME.mask.png beside it, or else its transparency."""
    mask_data_dir: str | None = None
    """A folder or s3:// URL of masks that are named like the photos. Turns on --masked_loss."""
    reference_data_dir: tuple[str, ...] = ()
    """To teach an edit: a folder or s3:// URL of the pictures before it, named like the photos, whose captions are then
    the instructions. Repeat the flag where each edit starts from several pictures. column:NAME is that column of a
    Parquet --dataset_name."""
    with_prior_preservation: bool = False
    """Also train on pictures of the subject's class, so that the model keeps its idea of that class."""
    class_prompt: str | None = None
    """The prompt for the class, such as "a photo of a dog"."""
    class_data_dir: str | None = None
    """Where class images are kept. Missing ones are generated, and reused by later runs."""
    num_class_images: PositiveInt = 100
    """How many class images to train on."""
    class_captions: bool = False
    """Show each class image that has a caption with that, and not with --class_prompt."""
    repeats: PositiveInt = 1
    """How many passes over the photos count as one epoch."""
    resolution: PositiveInt = 512
    """The side of the training pictures in pixels (default: the model's own). With several, as in 512,768,1024, each
    photo is trained at each, and pictures are drawn at the largest."""
    smaller_resolutions: tuple[PositiveInt, ...] = ()
    """Further sides to train at. --resolution 512,768,1024 is short for --resolution 1024 with 512 and 768 here."""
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
    skip_bad_photos: bool = False
    """Leave out, with a warning, each photo that is damaged or has a bad mask, instead of refusing the job."""
    forget_photos: bool = False
    """Keep the photos out of the report, and remove their copies and latents from --work_dir when the job ends."""

    @field_validator("aspect_ratio_buckets")
    @classmethod
    def _buckets_are_sizes(cls, text: str | None) -> str | None:
        size = r"[1-9]\d{0,4},[1-9]\d{0,4}"
        if text is not None and not re.fullmatch(f"{size}(;{size})*", text := text.replace(" ", "").rstrip(";")):
            raise ValueError('write each height and width as in "1024,1024;768,1360"')
        return text

    @field_validator("caption_extension")
    @classmethod
    def _extension_has_a_dot(cls, text: str | None) -> str | None:
        if text is not None and not re.fullmatch(r"\.?\w+", text):
            raise ValueError("write an ending such as .txt")
        return text and f".{text.removeprefix('.').lower()}"

    @model_validator(mode="before")
    @classmethod
    def _regularisation_is_prior_preservation(cls, values: Any) -> Any:
        implied = isinstance(values, dict) and values.get("reg_data_dir")
        return {"with_prior_preservation": True} | values if implied else values

    @model_validator(mode="before")
    @classmethod
    def _resolution_is_the_largest(cls, values: Any) -> Any:
        given = values.get("resolution") if isinstance(values, dict) else None
        text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
        if not re.fullmatch(r"[1-9]\d+([, ]+[1-9]\d+)*", text):  # 1,024 and 1,280 are no lists
            return values
        *smaller, largest = sorted(set(map(int, re.findall(r"\d+", text))))
        if smaller and values.get("smaller_resolutions"):
            raise ValueError("--resolution lists several sizes, and so does --smaller_resolutions. Keep one list")
        return values | {"resolution": largest} | ({"smaller_resolutions": smaller} if smaller else {})

    @field_validator("smaller_resolutions")
    @classmethod
    def _sides_are_in_order(cls, sides: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(sides)))

    @model_validator(mode="after")
    def _other_sides_are_smaller(self) -> Self:
        largest = self.resolution if "resolution" in self.model_fields_set else 0
        if any(side >= largest for side in self.smaller_resolutions):
            raise ValueError("--smaller_resolutions needs a --resolution that is larger than each of them")
        return self

    @model_validator(mode="after")
    def _subjects_are_complete(self) -> Self:
        sources = [f"--{name}" for name in SOURCES if getattr(self, name)]
        if len(sources) > 1:
            raise ValueError(f"{' and '.join(sources)} each say where the photos are. Keep one")
        if not sources:
            raise ValueError("--instance_data_dir is missing. It names the folder or s3:// URL with your photos")
        for subject in self.each_subject() if self.with_prior_preservation and not self.reg_data_dir else ():
            if missing := [f"--{name}" for name in ("class_prompt", "class_data_dir") if not getattr(subject, name)]:
                whose = f" for {subject.instance_data_dir}" if self.subjects else ""
                raise ValueError(f"--with_prior_preservation needs {' and '.join(missing)}{whose}")
        return self

    @model_validator(mode="after")
    def _edits_are_pairs(self) -> Self:
        if self.reference_data_dir and (self.subjects or self.train_data_dir):
            raise ValueError("--reference_data_dir is paired with one folder of photos. Give it as --instance_data_dir")
        if self.reference_data_dir and self.with_prior_preservation:
            raise ValueError("class images have no references. Leave out prior preservation or --reference_data_dir")
        return self

    def each_subject(self) -> list[SubjectSettings]:
        """The subjects, whichever way they were given."""
        shared = self.model_dump(include={"instance_prompt", "class_prompt", "class_data_dir", "mask_data_dir"})
        shared["instance_data_dir"] = self.instance_data_dir or self.dataset_name or self.train_data_dir
        entries = [subject.model_dump(exclude_none=True) for subject in self.subjects] or [{}]
        return [SubjectSettings(**shared | entry) for entry in entries]

    @property
    def resolutions(self) -> tuple[int, ...]:
        """Every side that the run trains at, in rising order."""
        return *self.smaller_resolutions, self.resolution

    def listed_buckets(self) -> list[tuple[int, int]]:
        """The widths and heights in `aspect_ratio_buckets`."""
        sizes = re.findall(r"(\d+),(\d+)", self.aspect_ratio_buckets or "")
        return [(int(width), int(height)) for height, width in sizes]
