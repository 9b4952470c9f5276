"""Samplers. Each draws the cohorts and holds its part of the accounting."""
