"""`python -m benchmarks.renumbered data|compare ...`"""

import importlib
import sys

from hybridlink.utils.console import run_command

COMMANDS = {"data": "write_data", "compare": "compare"}

if __name__ == "__main__":
    if (name := "".join(sys.argv[1:2])) not in COMMANDS:
        sys.exit(f"usage: python -m benchmarks.renumbered {'|'.join(COMMANDS)} [--help]")
    command = getattr(importlib.import_module(f"benchmarks.renumbered.{name}"), COMMANDS[name])
    run_command(command, f"benchmarks.renumbered {name}", sys.argv[2:])
