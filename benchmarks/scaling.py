"""Time and memory of all that is not a step, with 200 and with 2,000 class images, on a miniature model."""

import json
import tempfile
from pathlib import Path

from .measure import measure

BATCH = 50


def attempts(folder: Path, images: int) -> None:
    """The first run makes and encodes the class images. The second finds them, and their latents."""
    for attempt in ("first", "second"):
        output = folder / f"{attempt}-{images}"
        settings = {
            "pretrained_model_name_or_path": str(folder / "model"),
            "instance_data_dir": str(folder / "photos"),
            "instance_prompt": "a photo of sks toy",
            "output_dir": str(output),
            "work_dir": str(folder / f"work-{images}"),
            "with_prior_preservation": True,
            "class_prompt": "a photo of a toy",
            "class_data_dir": str(folder / f"class-{images}"),
            "num_class_images": images,
            "num_inference_steps": 2,
            "sample_batch_size": BATCH,
            "train_batch_size": BATCH,
            "max_train_steps": images // BATCH,  # so that every class image is seen
        }
        result = measure("command.train", settings, log=folder / "log", limit=1800, environment={}, cold=True)
        if "error" in result:
            raise SystemExit(result["error"])
        steps = sum(json.loads(row)["seconds"] for row in (output / "metrics.jsonl").read_text().splitlines())
        outside, host = result["wall_seconds"] - steps, result["peak_host_gib"]
        print(f"{images} class images, {attempt} run: {outside:.1f} s outside the steps, {host:.2f} GiB", flush=True)


def main() -> None:
    from trainer.commands.demo.pictures import draw_subject
    from trainer.families import miniature as miniatures

    with tempfile.TemporaryDirectory() as scratch:
        miniatures.build("sd", Path(scratch, "model"))
        draw_subject(Path(scratch, "photos"))
        for images in (200, 2000):
            attempts(Path(scratch), images)


if __name__ == "__main__":
    main()
