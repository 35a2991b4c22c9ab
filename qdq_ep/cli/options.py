"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[Path, Argument(metavar="MODEL", help="An ONNX file.", show_default=False)]

Input = Annotated[list[str] | None, Option("--input", metavar="NAME=FILE", help="One input, from a .npy or .pb file.")]
Inputs = Annotated[Path | None, Option(metavar="PATH", help="All inputs, from an .npz or a test_data_set folder.")]
Dim = Annotated[list[str] | None, Option(metavar="NAME=N", help="The size of a symbolic dimension of random inputs.")]
Shape = Annotated[list[str] | None, Option(metavar="NAME=1,3,224,224", help="The shape of a random input.")]
Context = Annotated[
    int | None, Option(min=0, metavar="N", help="For a decoder: one token after so many, in place of a prompt.")
]
Seed = Annotated[int, Option(min=0, metavar="N", help="The seed of random inputs.")]

Placement = Annotated[
    str, Option(metavar="auto|all|qdq", help="The GPU takes what is faster there, all it can, or only Q, DQ and BN.")
]
Adapter = Annotated[
    str | None, Option(metavar="NAME", help="An adapter's index, or words from its name, back end and implementation.")
]

Json = Annotated[bool, Option("--json", help="Print the whole result as JSON.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Write the whole result as a self-contained page.")]
Top = Annotated[int, Option(min=1, metavar="N", help="The most rows that a table prints.")]
RequireGpu = Annotated[
    bool, Option("--require-gpu", help="Exit with 1 and list the nodes that ran on the CPU, if any.")
]
Fetch = Annotated[list[str] | None, Option(metavar="NAME", help="Compute only this output; it may be repeated.")]
