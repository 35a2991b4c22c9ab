"""Small networks with the layers that detectors and text recognizers have and classifiers lack."""

import torch
from torch import nn


def conv_norm(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs))


class SplitBlock(nn.Module):
    """Halves the resolution, then refines half of the channels and passes the other half by, as YOLO does."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.half_width = outputs // 2
        self.shrink = nn.Sequential(conv_norm(inputs, outputs, stride=2), nn.SiLU())
        self.refine = nn.Sequential(conv_norm(self.half_width, self.half_width), nn.SiLU())
        self.mix = nn.Sequential(nn.Conv2d(3 * self.half_width, outputs, 1), nn.SiLU())

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        passed, refined = self.shrink(features).split(self.half_width, dim=1)
        return self.mix(torch.cat([passed, refined, refined + self.refine(refined)], dim=1))


class UNet(nn.Module):
    """Per-pixel scores at the image's own size, whose height and width must be multiples of 8."""

    def __init__(self) -> None:
        super().__init__()
        self.to_half = nn.Sequential(conv_norm(3, 19, stride=2), nn.LeakyReLU(0.1))
        self.to_quarter = SplitBlock(19, 54)
        self.to_eighth = SplitBlock(54, 102)
        self.from_eighth = nn.Upsample(scale_factor=2, mode="nearest")
        self.from_quarter = nn.Sequential(
            conv_norm(102 + 54, 61), nn.ReLU(), nn.ConvTranspose2d(61, 27, 4, stride=2, padding=1), nn.ReLU()
        )
        self.from_half = nn.Sequential(
            conv_norm(27 + 19, 23), nn.ReLU(), nn.ConvTranspose2d(23, 5, 2, stride=2), nn.Sigmoid()
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        half = self.to_half(image)
        quarter = self.to_quarter(half)
        features = self.from_eighth(self.to_eighth(quarter))
        features = self.from_quarter(torch.cat([features, quarter], dim=1))
        return self.from_half(torch.cat([features, half], dim=1))


class TextRecognizer(nn.Module):
    """For every four columns of a line of text, a probability for each of 97 characters."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(conv_norm(3, 32), nn.ReLU(), nn.MaxPool2d(2)),
            *(conv_norm(32, 64), nn.ReLU(), nn.MaxPool2d(2)),
            *(conv_norm(64, 128), nn.ReLU(), nn.MaxPool2d((2, 1))),
            *(conv_norm(128, 192), nn.ReLU(), nn.AvgPool2d((2, 1))),
        )
        self.context = nn.Sequential(
            *(nn.Conv1d(192, 192, 5, padding=2), nn.BatchNorm1d(192), nn.ReLU()),
            *(nn.Conv1d(192, 192, 3, padding=2, dilation=2), nn.BatchNorm1d(192), nn.ReLU()),
        )
        self.characters = nn.Linear(192, 97)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        columns = self.context(self.features(image).mean(dim=2))
        return self.characters(columns.transpose(1, 2)).softmax(dim=-1)
