"""What the learner's settings ask of the models is checked here, before any process starts."""

from pathlib import Path

from hybridlink.errors import InputError
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_renderer, locate
from hybridlink.training.rl.learner_config import LearnerSettings


def check_learner(config: LearnerSettings, folder: Path, agent_config: AgentConfig) -> None:
    if config.latent_rounds and agent_config.text_only:
        raise InputError("latent_rounds: a text-only agent has no latent steps to train")
    if config.latent_rounds and agent_config.lookahead:
        raise InputError("latent_rounds: this is for the paper's link; rewards train merged thoughts without it")
    if config.distillation is None:
        return
    if config.distillation.teacher is None:
        if agent_config.text_only:
            raise InputError("distillation.teacher: name one, since a text-only agent would be its own teacher")
        return
    teacher = locate(config.distillation.teacher, weights=False)
    ours, theirs = (load_renderer(model)[0].tokenizer.get_vocab() for model in (folder, teacher))
    if ours != theirs:
        raise InputError(
            f"distillation.teacher: {config.distillation.teacher} has another vocabulary than {config.model}, "
            "so it cannot score the student's tokens"
        )
