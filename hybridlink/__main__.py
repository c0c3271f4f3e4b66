import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # `python -m` adds the caller's folder, which may have a tools.py.

from hybridlink.cli import main

main()
