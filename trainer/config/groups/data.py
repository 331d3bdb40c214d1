from pydantic import PositiveInt

from . import Group


class DataSettings(Group):
    """Photos and prompts"""

    instance_data_dir: str
    """The folder or s3:// URL with photos of the subject."""
    instance_prompt: str
    """The prompt that names the subject, such as "a photo of sks dog"."""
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
    center_crop: bool = False
    """Crop photos in the middle, not at random."""
    random_flip: bool = False
    """Mirror photos at random."""
