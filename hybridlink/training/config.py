"""HybridSFT and HybridRL share these settings."""

from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from hybridlink.config.generation import Rules
from hybridlink.config.loader import Settings
from hybridlink.config.run import RunSettings
from hybridlink.data.sources import Source
from hybridlink.utils.published import public_settings
from tools.settings import ToolSettings


class Validation(Settings):
    data: Source
    """The held-out rows."""
    every: PositiveInt = 50
    """The number of steps between validations."""
    generate: bool = True
    """In SFT, also answer the questions, which needs an `answer` in each row."""
    rules: Rules = Rules()
    """The limits and guards of those episodes. In RL these are changes to `rules`."""


class TrainingConfig(RunSettings, ToolSettings):
    validation: Validation | None = None
    """Measure held-out loss and accuracy, and keep the most accurate weights in `best/`."""
    report_to: tuple[str, ...] = ()
    """Experiment trackers: `tensorboard`, `wandb`, `trackio`."""

    def recipe(self, kind: str) -> dict[str, Any]:
        """Return the settings that a checkpoint remembers. They are fit to publish, and omit the machine's own."""
        machine = {"output", "ray_address", "report_to", *ToolSettings.model_fields}
        values = self.model_dump(mode="json", exclude=machine)
        values["non_default"] = self.model_dump(mode="json", exclude=machine | {"model"}, exclude_defaults=True)
        if Path(self.model).exists():
            values |= {"model": str(Path(self.model).resolve()), "local_model": True}
        return public_settings({"stage": kind, **values})
