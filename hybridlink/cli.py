"""The `hybridlink` command is a table of sub-commands, each of which is loaded only when it is asked for."""

import gc
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from hybridlink import __version__
from hybridlink.errors import suggest
from hybridlink.utils.console import run_command

COMMANDS = {
    "compress": ("hybridlink_compress.commands:compress", "make a chat model answer in fewer forward passes"),
    "sft": ("train_sft:sft", "teach a model the hybrid format (HybridSFT)"),
    "rl": ("train_rl:rl", "improve it with GRPO (HybridRL)"),
    "ask": ("rollout.commands:ask", "answer one question"),
    "chat": ("rollout.commands:chat", "hold a conversation on one working memory"),
    "serve": ("rollout.server.command:serve", "serve OpenAI-compatible chat completions"),
    "eval": ("eval.commands:evaluate", "measure accuracy and cost"),
    "compare": ("eval.commands:compare", "set evaluations against each other, problem by problem"),
    "score": ("rewards.commands:score", "score saved outputs against their answers"),
    "inspect": ("eval.interpret.commands:inspect", "read an agent's latent thoughts"),
    "audit": ("eval.interpret.commands:audit", "test that the thoughts matter, and that their reading is faithful"),
    "report": ("eval.reports.report:report", "plot a run"),
    "export": ("hybridlink.model.export:export", "write a Hub folder, and push it"),
    "import": ("hybridlink.commands.released:import_checkpoint", "convert a checkpoint of the paper's release"),
    "doctor": ("rollout.doctor.command:doctor", "report what this machine can run, or what works on a model"),
    "data show": ("hybridlink.commands.data:show", "print a file's records as they are read"),
    "data generate": ("hybridlink.commands.data:generate", "write generated word problems"),
    "data convert": (
        "hybridlink.commands.data:convert",
        "turn chats, solutions or multi-hop QA into trajectories",
    ),
    "data annotate": ("hybridlink.commands.data:annotate", "choose the latent spans of trajectories by entropy"),
    "data distill": ("hybridlink_compress.commands:distill", "turn a model's own right episodes into trajectories"),
    "tool python": ("hybridlink.commands.tool:python", "run the code on stdin as the model's would be run"),
    "tool search": ("hybridlink.commands.tool:search", "print what the model would get for a query"),
    "tool call": ("hybridlink.commands.tool:call", "print what the model would get from one of your own tools"),
}
# The result of these commands goes to stdout, unless they are given --out.
_PRINTING = ("ask", "chat", "compare", "score", "doctor", "data", "tool")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    # torch and transformers make a million objects that live to the end. Python's frequent full garbage collections
    # would spend a second on them while they are imported.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    words = list(sys.argv[1:] if argv is None else argv)
    for name, (target, _) in COMMANDS.items():
        length = len(name.split())
        if words[:length] == name.split():
            module, function = target.split(":")
            command = getattr(importlib.import_module(module), function)
            only_prints = words[0] in _PRINTING and not any(word.startswith("--out") for word in words)
            run_command(command, f"hybridlink {name}", words[length:], only_prints or "--help" in words)
    if words == ["--version"]:
        print(__version__)
    elif not words or words[-1] in ("-h", "--help"):
        print("usage: hybridlink COMMAND [--help]\n\nAgents that think in latent space and act in text.\n")
        print("\n".join(f"  {name:<15}{summary}" for name, (_, summary) in COMMANDS.items()))
    else:
        asked = " ".join(word for word in words[:2] if not word.startswith("-")) or words[0]
        sys.exit(f"error: unknown command {asked!r}; {suggest(asked, COMMANDS)}")
    sys.exit(0)
