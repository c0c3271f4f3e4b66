"""A learner and a rollout worker run in the test's own process, for tests of the RL loop that need no Ray."""

import asyncio
import contextlib

from hybridlink.model.weights import merged_weights
from hybridlink.training.rl.learner import Learner
from hybridlink.training.run_folder import step_of
from rollout.distributed.worker import Job, RolloutWorker


class LocalWorker(RolloutWorker):
    """This worker has blocking methods, for a caller in the same process."""

    def generate(self, requests, temperature):
        jobs = (Job(request, seed, temperature) for request in requests for seed in request.seeds)
        episodes = iter(self.engine.gather(map(self._episode, jobs)))
        return [[next(episodes) for _ in request.seeds] for request in requests]

    def load_weights(self, weights):
        self.start_sync()
        self.engine.load_weights(dict(weights))
        self.finish_sync(self.engine.policy_version + 1)


class InProcessCluster:
    """This class has `Cluster`'s methods. An episode is finished as soon as it is asked for."""

    def __init__(self, settings, folder, agent_config, resume):
        self.learner = Learner(settings.learner, folder, agent_config, None, resume)
        self.worker = LocalWorker(settings.worker, folder, agent_config)
        self.update, self.read_thoughts = self.learner.update, self.worker.read_thoughts
        if resume:
            self.worker.engine.policy_version = step_of(resume) - 1
            self.sync_weights()

    def roll_out(self, requests, temperature):
        return [[*map(_finished, group)] for group in self.worker.generate(requests, temperature)]

    def heldout_loss(self, episodes):
        return self.learner.heldout_loss(episodes)

    def sync_weights(self):
        self.worker.load_weights(merged_weights(self.learner.model, self.learner.dtype))

    def health(self):
        return {"replaced_workers": 0, "fallback_routes": 0}

    def save(self, folder, with_state=False):
        self.learner.save(folder, with_state)


@contextlib.contextmanager
def connect(*arguments):
    yield InProcessCluster(*arguments)


def _finished(episode):
    future = asyncio.Future()
    future.set_result(episode)
    return future
