"""vLLM takes this scheduler (`scheduler_cls`). It hands over each step's reports, and fetches grammars' masks in time.

With asynchronous scheduling, a pass starts before the host has seen the last token, but a grammar's mask depends on
that token. vLLM solves this for its own grammars: it launches the pass, takes the earlier pass's outputs, and only then
samples. This scheduler asks for that order in the steps that have a constrained request.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from rollout.backends.vllm.protocol import Constraints, Receive, Report


class ReportingScheduler(AsyncScheduler):
    def listen(self, receive: Receive, constraints: Constraints, send: Callable[[list[str], np.ndarray], None]) -> None:
        """Set the callbacks of the next step. `send` takes request ids and their masks to the workers."""
        self._receive, self._constraints, self._send = receive, constraints, send

    def schedule(self, *arguments: Any) -> Any:
        batch = super().schedule(*arguments)
        # A request has a placeholder for this pass's token, and a second one while the last pass's is on its way.
        waiting = (self.requests[name].num_output_placeholders > 1 for name in self._constrained(batch))
        batch.pending_structured_output_tokens = any(waiting)
        return batch

    def get_grammar_bitmask(self, scheduler_output: Any) -> None:
        """vLLM calls this just before it samples. Our step applies the masks, so vLLM itself gets none."""
        if names := self._constrained(scheduler_output):
            self._send(names, np.stack([self._constraints[name]() for name in names]))

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if arrays := model_runner_output.logprobs:  # Converting whole arrays is far cheaper than slicing each row.
            latents, logprobs, integers = arrays[0], arrays[1].tolist(), arrays[2].tolist()
            for output in (output for group in outputs.values() for output in group.outputs):
                row = model_runner_output.req_id_to_index[output.request_id]
                self._receive(output, Report(latents[row], logprobs[row], integers[row]))
        return outputs

    def _constrained(self, batch: Any) -> list[str]:
        return [name for name in self._constraints if name in batch.num_scheduled_tokens]
