"""`providers=` lists as onnxruntime programs write them."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime

from ..errors import InputError, warn

PROVIDER = "WgpuExecutionProvider"
CPU = "CPUExecutionProvider"

type Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
type ProviderOptions = Sequence[Mapping[str, Any]]

_OWN_OPTIONS = ("placement", "adapter")


def _pairs(providers: Providers, options: ProviderOptions | None) -> list[Any]:
    if isinstance(providers, str):
        raise InputError(f"providers is a list, such as [{providers!r}]")
    if options is not None and len(options) != len(providers):
        raise InputError("providers and provider_options differ in length")
    pairs = list(zip(providers, options)) if options else [(p, {}) if isinstance(p, str) else p for p in providers]
    for pair in pairs:
        match pair:
            case (str(), Mapping()):
                continue
        raise InputError(f"a provider is a name, or a name with a dict of options, not {pair!r}")
    return pairs


def split_providers(
    providers: Providers | None, options: ProviderOptions | None
) -> tuple[dict[str, Any], dict[str, dict[str, str]]]:
    """The options of our provider, and the providers that serve the CPU islands, each with its options.

    Those that this build of onnxruntime lacks are dropped: wgpu stands in for them.
    """
    own: dict[str, Any] = {}
    others: dict[str, dict[str, str]] = {}
    for name, given in _pairs(providers, options) if providers else ():
        if name == PROVIDER:
            own = dict(given)
        elif name in onnxruntime.get_available_providers():
            others.setdefault(name, {str(key): str(value) for key, value in given.items()})
        elif name not in onnxruntime.get_all_providers():
            warn(f"qdq_ep ignores the unknown provider {name!r}", UserWarning)
    for key in own:
        if key not in _OWN_OPTIONS:
            raise InputError(f"{PROVIDER} has no option {key!r}; it has {' and '.join(_OWN_OPTIONS)}")
    others.setdefault(CPU, {})
    return own, others
