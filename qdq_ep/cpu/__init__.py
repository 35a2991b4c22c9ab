"""CPU islands and the oracle."""
