"""Writes OUT_DIR/<name>_<form>.onnx for each model and form asked for."""

import argparse
import logging
from pathlib import Path

import onnx

from models.catalog import MODELS
from models.forms import FORMS, Builder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models", description=__doc__)
    parser.add_argument("folder", metavar="OUT_DIR", type=Path)
    parser.add_argument("names", metavar="NAME", nargs="*", help=f"default: all of {', '.join(MODELS)}")
    parser.add_argument("--seeded", action="store_true", help="use seeded weights, and download nothing")
    parser.add_argument("--form", nargs="+", action="extend", choices=FORMS, help="default: all that a model has")
    arguments = parser.parse_intermixed_args()

    wanted = {}
    for name in arguments.names or MODELS:
        if name not in MODELS:
            parser.error(f"no model is named {name}; choose from {', '.join(MODELS)}")
        if forms := [form for form in MODELS[name].forms if form in (arguments.form or FORMS)]:
            wanted[name] = forms
        elif arguments.names:
            parser.error(f"{name} comes only as {', '.join(MODELS[name].forms)}")

    logging.disable(logging.WARNING)  # The quantizers log a line for every node.
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name, forms in wanted.items():
        builder = Builder(MODELS[name], arguments.seeded)
        for form in forms:
            path = arguments.folder / f"{name}_{form}.onnx"
            onnx.save(builder.build(form), path)
            print(f"{path}  {path.stat().st_size / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
