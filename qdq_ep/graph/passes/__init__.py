"""Rewrites. `flattening` and `branches` change the model before any claim.

The others change only the steps of a GPU island, so that the oracle and the CPU keep the literal nodes.
"""
