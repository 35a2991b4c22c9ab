"""Builders of the models that qdq_ep is tested and measured on."""

from typing import Any

from numpy.typing import NDArray

type Feed = dict[str, NDArray[Any]]
"""A model's inputs by name, each with the batch on its first axis."""
