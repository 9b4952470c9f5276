"""Reads and writes the files of Keras 3, which cannot be installed beside TFF."""
