"""The `qdq-ep` command, and the terminal and HTML views of the tools' results."""

from .commands import main

__all__ = ["main"]
