"""The specs that many ops share, each with its key, its candidates and its default."""
