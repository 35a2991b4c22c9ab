"""The kernel packages' own cases, rendered and timed."""
