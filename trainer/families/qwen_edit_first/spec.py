from typing import Any

from ..qwen_edit.spec import MEGAPIXEL, QwenEditSpec


class QwenEditFirstSpec(QwenEditSpec):
    title = "Qwen-Image-Edit"
    pipeline_class = "QwenImageEditPipeline"
    reference_frames = (1,)
    seen_pixels = MEGAPIXEL
    defaults = {**QwenEditSpec.defaults, "num_inference_steps": 50}

    def reference_arguments(self, pictures: list[Any]) -> dict[str, Any]:
        """The pipeline would not scale a list's picture for the text encoder."""
        return {"image": pictures[0]}


SPEC = QwenEditFirstSpec()
