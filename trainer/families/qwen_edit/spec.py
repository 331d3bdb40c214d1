from ..qwen_image.spec import QwenImageSpec

MEGAPIXEL = 1024**2
SEEN_TOKEN = 28**2
"""The pixels that Qwen2.5-VL makes one token of."""


class QwenEditSpec(QwenImageSpec):
    title = "Qwen-Image-Edit 2509 and 2511"
    pipeline_class = "QwenImageEditPlusPipeline"
    sibling_pipelines = ()
    reference_frames: tuple[int, ...] = (1, 2, 3)
    needs_references = True
    draws_batches = False
    seen_pixels = 384**2
    """The area at which the text encoder is shown a reference."""
    defaults = {**QwenImageSpec.defaults, "max_train_steps": 1000, "num_inference_steps": 40}

    @property
    def tokenizers(self) -> tuple[str, ...]:
        """The pipeline demands the first, and uses the second."""
        return "tokenizer", "processor"

    def tokenizer_of(self, encoder: str) -> str:
        return "processor"

    def with_references(self, pixels: int, text_tokens: int, references: int) -> tuple[int, int]:
        """The pipeline scales each to a megapixel, whatever the size of the result."""
        return pixels + references * MEGAPIXEL, text_tokens + references * self.seen_pixels // SEEN_TOKEN


SPEC = QwenEditSpec()
