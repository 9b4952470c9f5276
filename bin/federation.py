#!/usr/bin/env python3
"""Sets up and runs real sites. See --help."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from tff_adaptive.cli.federation import main

    main()
