"""From a raw table to a model's inputs, with what is learned from the data released privately."""
