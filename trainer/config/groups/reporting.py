from pydantic import PositiveInt

from . import Group


class ReportingSettings(Group):
    """Previews and tracking"""

    validation_prompt: tuple[str, ...] = ()
    """A prompt to preview during training. Repeat the flag for several."""
    validation_steps: PositiveInt = 100
    """Preview every so many steps."""
    num_validation_images: PositiveInt = 4
    """How many pictures to make for each prompt."""
    num_inference_steps: PositiveInt = 25
    """Denoising steps for previews and class images (default: the model's own)."""
    validation_guidance_scale: float = 7.5
    """Guidance for previews and class images (default: the model's own)."""
