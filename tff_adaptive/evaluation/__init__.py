"""Scores of a model on clients' data, and their plots. Nothing here has noise."""
