"""These helpers build and step engines for the tests of the hf back end."""

from hybridlink.config.generation import EngineSettings
from rollout.engine.sequence import Mode
from rollout.episode import generate
from rollout.loading import make_engine


def engine_for(model, graphs=False, **settings):
    """With `graphs`, the engine takes a GPU's path: static buffers, and each pass launched before the last is read."""
    engine = make_engine(model, EngineSettings(**{"compile": False} | settings))
    if graphs:
        engine.core.hf.use_graphs()
    return engine


def together(model, requests, tools=(), **options):
    return generate(engine_for(model, **options), requests, tools)


def solo(model, requests, tools=()):
    return [together(model, [request], tools)[0] for request in requests]


def finish(engine, requests):
    """Step the synchronous engine until all the requests have ended or failed, and return their sequences."""
    sequences = [engine.core.add(request) for request in requests]
    while any(sequence.mode is not Mode.DONE for sequence in sequences):
        engine.core.advance()
    return sequences
