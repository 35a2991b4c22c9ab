"""Runs a partitioned model: its islands, their order, and the choice of where each runs."""
