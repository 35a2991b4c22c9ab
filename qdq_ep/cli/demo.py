"""The demo: a small quantized CNN reads digits that it was not trained on."""

from dataclasses import dataclass

import numpy as np

from ..demo import IMAGES_PATH, MODEL_PATH
from ..session import InferenceSession
from ..tools.compare.comparison import Comparison, compare
from ..tools.explain.explanation import Explanation, explain
from . import compare_view, explain_view, terminal
from .report import Fact, Report

_SHOWN = 8
_SHADES = np.array(list(" .:+#@"))


@dataclass(frozen=True)
class Demo:
    predictions: list[int]
    labels: list[int]
    explanation: Explanation
    comparison: Comparison


def _held_out() -> tuple[np.ndarray, list[int]]:
    with np.load(IMAGES_PATH) as data:
        return data["image"], data["label"].tolist()


def run(placement: str, adapter: str | None) -> Demo:
    images, labels = _held_out()
    session, feed = InferenceSession(MODEL_PATH, placement=placement, adapter=adapter), {"image": images}
    (logits,) = session.run(None, feed)
    comparison = compare(session, feed, progress=terminal.progress)
    return Demo(logits.argmax(1).tolist(), labels, explain(session, feed), comparison)


def reports(demo: Demo) -> list[Report]:
    images = _held_out()[0][:_SHOWN, 0]
    drawn = _SHADES[np.rint(images * (len(_SHADES) - 1)).astype(int)]
    picture = [Fact("", " ".join("".join(image[row]) for image in drawn)) for row in range(images.shape[1])]
    for label, digits in (("read as", demo.predictions), ("label", demo.labels)):
        picture.append(Fact(label, " ".join(str(digit).center(images.shape[2]) for digit in digits[:_SHOWN])))
    correct = sum(np.equal(demo.predictions, demo.labels))
    where, verdict = demo.explanation, compare_view.report(demo.comparison)
    return [
        Report(f"A quantized CNN reads {correct} of {len(demo.labels)} held-out digits correctly", facts=picture),
        Report(
            explain_view.headline(where),
            facts=[Fact("Adapter", where.adapter or "none in use")],
            tables=[explain_view.kernels(where)],
        ),
        Report(verdict.title, "", verdict.passed, compare_view.outputs(demo.comparison), tables=verdict.tables[:1]),
    ]
