"""The settings, by topic. A group's docstring is its heading in `--help`, and a field's docstring its help."""

from pydantic import BaseModel, ConfigDict


class Group(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
