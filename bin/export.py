#!/usr/bin/env python3
"""Writes a trained model in formats that run anywhere. See --help."""

import pathlib
import sys

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1]))

from tff_adaptive.cli.export import main

if __name__ == "__main__":
    main()
