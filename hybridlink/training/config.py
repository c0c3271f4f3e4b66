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
        chosen = self.model_dump(mode="json", exclude=machine | {"model"}, exclude_defaults=True)
        # Some defaults follow from these keys, as the lookahead link's learning rates do.
        leading = {key: getattr(self, key) for key in chosen if key in ("data", "link", "lora", "environment")}
        defaults = type(self).model_validate({"model": self.model, "output": self.output, **leading})
        values["non_default"] = _changes(chosen, defaults.model_dump(mode="json", exclude={*leading}))
        if Path(self.model).exists():
            values |= {"model": str(Path(self.model).resolve()), "local_model": True}
        return public_settings({"stage": kind, **values})


def _changes(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the nested `values` without those that equal their default."""
    changes: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            changes |= {key: inner} if (inner := _changes(value, defaults[key])) else {}
        elif value != defaults.get(key, ...):
            changes[key] = value
    return changes
