"""The demo's model, a small quantized CNN that reads digits, and the images held out from its training.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak
(UCI Machine Learning Repository, 1998, CC BY 4.0), scaled to [0, 1]. `train.py` makes both files.
"""

from pathlib import Path

MODEL_PATH = Path(__file__).with_name("digits.onnx")
"""Takes `image`, float32 [batch, 1, 8, 8], and gives `logits`, float32 [batch, 10]."""

IMAGES_PATH = Path(__file__).with_name("digits.npz")
"""Holds `image` and `label`."""
