"""PyTorch networks with their weights, published or seeded."""

import sys

import timm
import torch
from torch import nn

from models.photos import photos


def with_distinct_vectors(network: nn.Module) -> nn.Module:
    """Add noise to untrained biases and scales: all zeros or ones hide a wrong kernel, and the exporter merges them."""
    with torch.no_grad():
        for parameter in network.parameters():
            if parameter.ndim == 1:
                parameter += 0.02 * torch.randn_like(parameter)
    return network


def with_settled_norms(network: nn.Module) -> nn.Module:
    """Fit an untrained CNN's BatchNorm statistics to real photos, so that its activations neither die nor explode."""
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            # By default a residual branch's last scale is often zero, which silences the branch.
            nn.init.uniform_(norm.weight, 0.4, 0.8)
            nn.init.normal_(norm.bias, mean=0.5, std=0.2)
            norm.momentum = 1.0
    with torch.no_grad():
        with_distinct_vectors(network).train()(torch.from_numpy(photos()))
    return network.eval()


def timm_classifier(name: str, seeded: bool) -> nn.Module:
    network = timm.create_model(name, pretrained=not seeded)
    return with_settled_norms(network) if seeded else network


def transformer(class_name: str, repository: str, seeded: bool, **seeded_config: int) -> nn.Module:
    """A model from transformers. `seeded_config` is where `repository` departs from its class's defaults."""
    # transformers would take this repository's kernels/ for its own optional package of that name, so hide it.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    import transformers

    kind = getattr(transformers, class_name)
    if seeded:
        config = kind.config_class(attn_implementation="eager", **seeded_config)
        return FirstOutput(with_distinct_vectors(kind(config)))
    return FirstOutput(kind.from_pretrained(repository, attn_implementation="eager", use_kernels=False))


class FirstOutput(nn.Module):
    """Unwraps a network that returns its outputs by name."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return next(iter(self.network(*inputs).values()))
