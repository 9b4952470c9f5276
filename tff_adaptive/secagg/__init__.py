"""Secure aggregation with real masks (Bonawitz et al. 2017, Bell et al. 2020)."""
