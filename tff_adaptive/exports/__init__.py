"""Hands a trained model over in formats that take raw inputs and need nothing of this package."""
