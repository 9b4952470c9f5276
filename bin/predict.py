#!/usr/bin/env python3
"""Writes a trained model's predictions for new data. See --help."""

import pathlib
import sys

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1]))

from tff_adaptive.cli.predict import main

if __name__ == "__main__":
    main()
