"""TensorBoard's event files, one for each attempt. Written directly: a SummaryWriter costs milliseconds a step."""

import time
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ..history import History
from ..sheet import contact_sheet
from ..verdict import Preview


class TensorBoard:
    def __init__(self, history: History) -> None:
        self._folder = history.output.folder
        name = f"events.out.tfevents.{int(time.time())}.dreamfleet.{len(history.attempts.rows):04}"
        self._path = self._folder / Path(history.job.settings.logging_dir).expanduser() / name
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._records = RecordWriter(self._path.open("wb", buffering=0))
        self._write(0, file_version="brain.Event:2")
        # Tells TensorBoard to forget what an earlier attempt logged from here on.
        self._write(history.step + 1 if history.step else 0, session_log=SessionLog(status=SessionLog.START))

    def step(self, step: int, row: dict[str, float]) -> None:
        self._write(step, summary=Summary(value=_scalars("train", row)))

    def preview(self, preview: Preview, recommended: int | None) -> None:
        scores = preview.scores | ({"recommended_step": recommended} if recommended else {})
        sheets = [Summary.Value(tag="previews", image=self._sheet(preview))] if preview.pictures else []
        self._write(preview.step, summary=Summary(value=[*_scalars("scores", scores), *sheets]))

    def export(self, files: list[str]) -> None:
        """TensorBoard has no notion of a result."""

    def flush(self) -> list[str]:
        inside = self._path.resolve().is_relative_to(self._folder.resolve())
        return [self._path.resolve().relative_to(self._folder.resolve()).as_posix()] if inside else []

    def close(self, state: str) -> None:
        self._records.close()

    def _sheet(self, preview: Preview) -> Any:
        rows = {text: [Image.open(self._folder / name) for name in names] for text, names in preview.pictures.items()}
        sheet, encoded = contact_sheet(rows), BytesIO()
        sheet.save(encoded, "JPEG", quality=88)
        return Summary.Image(width=sheet.width, height=sheet.height, encoded_image_string=encoded.getvalue())

    def _write(self, step: int, **content: Any) -> None:
        self._records.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())


def _scalars(section: str, values: dict[str, float]) -> list[Any]:
    return [Summary.Value(tag=f"{section}/{name}", simple_value=value) for name, value in values.items()]
