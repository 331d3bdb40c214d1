from ..qwen_image.spec import QwenImageSpec


class QwenEditSpec(QwenImageSpec):
    title = "Qwen-Image-Edit 2509 and 2511"
    pipeline_class = "QwenImageEditPlusPipeline"
    sibling_pipelines = ()
    reference_frames = (1, 2, 3)
    needs_references = True
    draws_batches = False
    defaults = {**QwenImageSpec.defaults, "max_train_steps": 1000, "num_inference_steps": 40}

    @property
    def tokenizers(self) -> tuple[str, ...]:
        """The pipeline demands the first, and uses the second."""
        return "tokenizer", "processor"

    def tokenizer_of(self, encoder: str) -> str:
        return "processor"


SPEC = QwenEditSpec()
