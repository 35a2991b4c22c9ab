"""Trains and quantizes the demo's model. Run it from a checkout: python -m models.demo.train"""

import numpy as np
import onnx
import onnxruntime as ort
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from models import quantize
from models.demo import IMAGES_PATH, MODEL_PATH
from models.export import Signature, export
from models.networks import conv_norm

EPOCHS = 30
BATCH_SIZE = 64
BRIGHTEST_PIXEL = 16


class DigitReader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(conv_norm(1, 16), nn.ReLU(), conv_norm(16, 32), nn.ReLU(), nn.MaxPool2d(2))
        self.residual = conv_norm(32, 32)
        self.head = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 2 * 2, 10))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = self.stem(image)
        return self.head(features + self.residual(features))


def train(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    torch.manual_seed(0)
    network = DigitReader()
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    return network


def main() -> None:
    digits = load_digits()
    images = (digits.images[:, None] / BRIGHTEST_PIXEL).astype(np.float32)
    train_images, held_out_images, train_labels, held_out_labels = train_test_split(
        images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    network = train(torch.from_numpy(train_images), torch.from_numpy(train_labels))
    calibration = {"image": train_images}
    model = export(network, calibration, Signature(), fold=False)
    onnx.save(quantize.static(model, calibration), MODEL_PATH)
    np.savez_compressed(IMAGES_PATH, image=held_out_images, label=held_out_labels)

    (logits,) = ort.InferenceSession(MODEL_PATH).run(None, {"image": held_out_images})
    print(f"{np.sum(logits.argmax(1) == held_out_labels)} of {len(logits)} held-out images read correctly")


if __name__ == "__main__":
    main()
