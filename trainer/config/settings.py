"""All groups of settings as one flat, frozen model."""

from typing import Any, Self

from .groups.cluster import ClusterSettings
from .groups.data import DataSettings
from .groups.hardware import HardwareSettings
from .groups.model import ModelSettings
from .groups.objective import ObjectiveSettings
from .groups.output import OutputSettings
from .groups.reporting import ReportingSettings
from .groups.training import TrainingSettings


class Settings(
    ModelSettings,
    DataSettings,
    OutputSettings,
    TrainingSettings,
    ObjectiveSettings,
    ReportingSettings,
    HardwareSettings,
    ClusterSettings,
):
    def given(self, name: str) -> bool:
        """Whether the setting has been chosen, as opposed to left at its default."""
        return name in self.model_fields_set

    def replace(self, **values: Any) -> Self:
        return self.model_validate(self.model_dump(exclude_unset=True) | values)

    def with_defaults(self, **defaults: Any) -> Self:
        """Fill in what has not been chosen: explicit settings always win."""
        return self.replace(**{name: value for name, value in defaults.items() if not self.given(name)})
