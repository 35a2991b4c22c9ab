"""Tools over a session: compare, profile and bench."""
