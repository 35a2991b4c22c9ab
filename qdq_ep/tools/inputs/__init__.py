"""Feeds for the tools: read from files, or made at random."""
