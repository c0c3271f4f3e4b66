"""These are the options of `hybridlink serve`."""

from pydantic import Field, NonNegativeInt, PositiveInt

from rollout.options import BackendOptions, Generation
from tools.settings import EnvironmentSettings


class ServeOptions(EnvironmentSettings, Generation, BackendOptions):
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key in HYBRIDLINK_API_KEY."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on; 0 takes a free one."""
    max_requests: PositiveInt = 256
    """Requests that may run or wait at once. More are refused."""
    max_body: PositiveInt = 1 << 20
    """Bytes in a request."""
    conversations: NonNegativeInt = 64
    """Conversations whose KV cache, and whose session of an environment, are kept between turns."""
    max_stored_bytes: NonNegativeInt = 1 << 30
    """Bytes of memory for conversations' thoughts, and as many again for stored responses."""
    stored_responses: NonNegativeInt = 1024
    """Responses that `previous_response_id` can name."""
    answer_tags: bool = True
    """Leave the `<answer>` tags in a reply's content. A request's `answer_tags` wins."""
