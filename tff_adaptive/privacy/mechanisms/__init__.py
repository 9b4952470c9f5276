"""Noise mechanisms. Each holds its noise, its state and its part of the accounting."""
