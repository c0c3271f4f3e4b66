"""What the engine generates agrees with one pass without a cache."""

import torch

from hybridlink.model.layout import Slot


def assert_equals_uncached(model, episode, temperature=1.0):
    """Check every log-prob and latent vector of the last turn."""
    layout, turn = model.lay_out([episode]), episode.last_turn()
    with torch.no_grad():
        hidden, logprobs = model.hidden_of(layout), model.replay(layout, temperature)
        own = logprobs[len(logprobs) - len(turn.logprobs) :]
        torch.testing.assert_close(own, torch.tensor(turn.logprobs), atol=2e-4, rtol=0)
        if steps := turn.latent_steps:
            latents = model.think(hidden[layout.where(Slot.THOUGHT)[-steps:] - 1])
            torch.testing.assert_close(latents, layout.latents[-steps:], atol=2e-4, rtol=0)
