"""What a run trains on, once it has been checked."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict


class Photo(BaseModel):
    model_config = ConfigDict(frozen=True)

    path: Path
    digest: str
    """SHA-256 of the file."""
    width: int
    """Once upright, like the height."""
    height: int
    caption: str | None = None
    mask: Path | None = None
    """A picture that is white where the loss counts. The photo's own path stands for its transparency."""
    mask_digest: str | None = None
    references: tuple["Photo", ...] = ()
    """For an edit, the pictures from which this one is to be made."""

    def has_shape_of(self, other: "Photo") -> bool:
        """Closely enough for a crop of one to show the same part of the other."""
        return abs(other.width / other.height * self.height / self.width - 1) <= 0.02


class Subject(BaseModel):
    model_config = ConfigDict(frozen=True)

    prompt: str
    """For photos that have no caption."""
    photos: tuple[Photo, ...]
    weight: float = 1.0
    repeats: int = 1
    class_prompt: str | None = None
    class_dir: str | None = None
    """Where missing class images are to be put, as the user gave it. None if none are ever generated."""
    class_photos: tuple[Photo, ...] = ()
    """Those that exist already, up to the number wanted."""
    held_out: tuple[Photo, ...] = ()
    """Never trained on, and each with its prompt as its caption. The first subject has those of the whole run."""
