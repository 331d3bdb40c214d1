"""The first Qwen-Image-Edit: one reference, with no label, which the text encoder sees as large as the VAE does."""

from PIL.Image import Image

from ..qwen_edit.model import PICTURE, QwenEdit


class QwenEditFirst(QwenEdit):
    label = PICTURE.partition(": ")[2]

    def as_seen(self, picture: Image) -> Image:
        return self.fit_reference(picture)


FAMILY = QwenEditFirst
