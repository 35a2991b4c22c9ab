"""onnxruntime's options, less the calls that swap a model's weights where the GPU would not see it."""

from typing import Any, NoReturn

import onnxruntime

from .errors import InputError


def _refuse(self: object, *arguments: Any) -> NoReturn:
    raise InputError("options cannot replace a model's weights; make them inputs too, and override them in the feed")


class SessionOptions(onnxruntime.SessionOptions):
    add_initializer = add_external_initializers = _refuse


class RunOptions(onnxruntime.RunOptions):
    add_active_adapter = _refuse
