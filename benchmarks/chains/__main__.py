import sys

from benchmarks.chains.data import prepare
from hybridlink.utils.console import run_command

if __name__ == "__main__":
    run_command(prepare, "benchmarks.chains", sys.argv[1:])
