"""These are the options of `hybridlink serve`."""

from pydantic import Field, NonNegativeInt, PositiveInt

from rollout.options import BackendOptions, Generation
from tools.settings import EnvironmentSettings


class ServeOptions(EnvironmentSettings, Generation, BackendOptions):
    host: str = "127.0.0.1"
    """The server listens on this address. Any but loopback needs a key in HYBRIDLINK_API_KEY."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The server listens on this port; 0 takes a free one."""
    max_requests: PositiveInt = 256
    """This many requests may run or wait at once. More are refused."""
    max_body: PositiveInt = 1 << 20
    """A request may have this many bytes."""
    conversations: NonNegativeInt = 64
    """This many conversations keep their KV cache, and their session of an environment, between turns."""
    max_stored_bytes: NonNegativeInt = 1 << 30
    """Conversations' thoughts may take this many bytes of memory, and stored responses as many again."""
    stored_responses: NonNegativeInt = 1024
    """`previous_response_id` can name this many of the latest responses."""
    answer_tags: bool = True
    """A reply's content keeps its `<answer>` tags. A request's `answer_tags` wins."""
