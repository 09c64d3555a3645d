#!/usr/bin/env python3
"""`indexed retro` under Megatron's name. It also works from a plain clone."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from indexed.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["retro", *sys.argv[1:]]))
