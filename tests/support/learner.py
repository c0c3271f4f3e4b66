"""These helpers make a learner in this process, and sample episodes from its own weights."""

import torch

from hybridlink.config.generation import Rules, Sampling
from hybridlink.model.checkpoint import read_agent_config
from hybridlink.model.weights import trainable
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.learner import Learner
from rollout.episode import generate, make_request
from rollout.loading import make_engine
from tests.support.tiny import EIGHT, Adder

TEMPERATURE = 1.4


def settings(model="unread", **changes):
    values = {"model": str(model), "data": "unread", "output": "unwritten", "minibatches": 1, "lr": 1e-4}
    return RLConfig(**values | {"temperature": TEMPERATURE} | changes).learner_settings


def make_learner(model, resume=None, sharding=None, **changes):
    return Learner(settings(model, **changes), model, read_agent_config(model), sharding, resume)


def roll_out(model, count, temperature=TEMPERATURE, **rules):
    """Sample an episode for each of the first `count` sums."""
    rules, sampling = Rules(**{"budget": 90} | rules), Sampling(temperature=temperature)
    requests = [make_request(model, row["question"], rules, sampling, seed) for seed, row in enumerate(EIGHT[:count])]
    return generate(make_engine(model), requests, [Adder()])


def gradient_of_update(learner, groups):
    """Return the metrics, and the gradient by name. The weights stay as they are."""
    gradient = {}

    def step(lr):
        gradient.update({name: part.grad for name, part in trainable(learner.model).items() if part.grad is not None})
        learner.model.zero_grad()
        return torch.nn.utils.get_total_norm(gradient.values())

    learner.optimizer.step = step
    return learner.update(groups), gradient


def disturb(parameters, size):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in parameters:
            parameter += size * torch.randn_like(parameter)
