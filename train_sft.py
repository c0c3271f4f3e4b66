"""HybridSFT: format activation, link activation, then self-conditioned training."""

import argparse
import gc
import sys

from hybridlink.config import load_config, training_arguments
from hybridlink.console import log, run_command
from hybridlink.sft.config import SFTConfig


def sft(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Teach a model to think in latent space and act in text. Run it again to resume."""
    training_arguments(parser)
    args, flags = parser.parse_known_args(argv)
    config = load_config(SFTConfig, args.config, flags)
    train(config, args.overwrite)


def train(config: SFTConfig, overwrite: bool = False) -> None:
    import os
    from transformers import set_seed

    from hybridlink.model.checkpoint import load_model
    from hybridlink.run import RunFolder, termination_request
    from hybridlink.sft.examples import describe, tokenise
    from hybridlink.sft.stages import run_stage
    from hybridlink.sft.trainer import Job

    run = RunFolder(config.output)
    trajectories = [source.trajectories(config.python) for source in config.data]
    profile = describe([row for rows in trajectories for row in rows], config)
    with run.claim("sft", config, overwrite, None), termination_request() as terminate:
        start = config.model
        for name in config.schedule():
            result = run.final if name == list(config.schedule())[-1] else run.path / "stages" / name
            if not result.exists():
                set_seed(config.seed)
                model = load_model(start, new_link=True)
                model.profile = profile
                examples = [tokenise(s, rows, model.codec, config, profile, model.max_context) for s, rows in zip(config.data, trajectories)]
                log.info("%s", sum(e.length for x in examples for e in x))
                run_stage(model, name, examples, Job(config, run, [], None, terminate, 1), result)
                del model
                gc.collect()
            start = str(result)


if __name__ == "__main__":
    run_command(sft, "train_sft.py", sys.argv[1:])
