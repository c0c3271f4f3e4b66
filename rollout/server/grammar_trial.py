"""This script compiles the grammar on standard input within limits. It imports nothing but llguidance.

A schema such as `{"maxItems": 2147483647}` takes all memory, and a long chain of `$ref` overflows the stack. Neither
can be caught inside a process.
"""

import resource
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

_SECONDS, _MEMORY, _STACK = 2, 1 << 30, 1 << 19  # The stack is smaller than that of the server's threads.

if __name__ == "__main__":
    for limit, value in [(resource.RLIMIT_CORE, 0), (resource.RLIMIT_CPU, _SECONDS), (resource.RLIMIT_DATA, _MEMORY)]:
        with suppress(ValueError):  # macOS cannot limit memory.
            resource.setrlimit(limit, (value, value))
    grammar = LLMatcher.grammar_from_lark(sys.stdin.read())
    threading.stack_size(_STACK)
    threading.Thread(target=lambda: LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()).start()
