"""A run with canary clients, and what an adversary makes of it."""
