"""Settings that HybridSFT and HybridRL share."""

from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from hybridlink.config import Settings
from hybridlink.data.sources import Source
from hybridlink.decoding import Rules
from tools.settings import ToolSettings


class Lora(Settings):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32
    targets: tuple[str, ...] = ()  # module names; none: every linear layer but the head


class Validation(Settings):
    data: Source
    every: PositiveInt = 50
    generate: bool = True  # SFT: also answer the questions, which needs an `answer` in each row
    rules: Rules = Rules()


class TrainingConfig(Settings, ToolSettings):
    model: str  # a folder or a Hub id
    output: Path
    seed: NonNegativeInt = 42
    lora: Lora | None = None
    freeze_embeddings: bool = False  # all rows of the embeddings and the head but the anchors'
    gradient_checkpointing: bool = False
    deepspeed: Path | None = None
    max_grad_norm: PositiveFloat = 1.0
    weight_decay: NonNegativeFloat = 0.0
    save_every: PositiveInt = 100
    keep_last: PositiveInt = 2
    validation: Validation | None = None
    report_to: tuple[str, ...] = ()

    def recipe(self, kind: str) -> dict[str, Any]:
        """The settings that a checkpoint remembers. Those of the machine stay out, and paths keep their last part."""
        values = self.model_dump(
            mode="json", exclude={"output", "ray_address", "report_to", *ToolSettings.model_fields}
        )
        for source in [*values["data"], *([values["validation"]["data"]] if self.validation else [])]:
            source["path"] = Path(source["path"]).name
        for term in values.get("reward", {}).get("functions", ()):
            term["function"] = Path(term["function"]).name
        values["deepspeed"] = self.deepspeed and self.deepspeed.name
        if Path(self.model).exists():
            values["model"], values["local_model"] = Path(self.model).resolve().name, True
        return {"stage": kind, **values}
