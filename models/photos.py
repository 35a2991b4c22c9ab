"""Real photos, from those that ship inside scikit-image, for calibrating and checking image models."""

import numpy as np
from numpy.typing import NDArray
from skimage import color, data, transform

PHOTOS = {
    "cat": data.chelsea,
    "coffee": data.coffee,
    "astronaut": data.astronaut,
    "rocket": data.rocket,
    "motorcycle": lambda: data.stereo_motorcycle()[0],
    "cameraman": lambda: color.gray2rgb(data.camera()),
    "coins": lambda: color.gray2rgb(data.coins()),
    "galaxies": data.hubble_deep_field,
}
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def photos(height: int = 224, width: int = 224) -> NDArray[np.float32]:
    """`PHOTOS` as a [photo, 3, height, width] batch, normalized as ImageNet classifiers expect."""
    pixels = np.stack([transform.resize(load(), (height, width)) for load in PHOTOS.values()])
    normalized = (pixels - IMAGENET_MEAN) / IMAGENET_DEVIATION
    return np.ascontiguousarray(normalized.transpose(0, 3, 1, 2), np.float32)
