"""The table of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import nn
from torchvision.models import quantization, segmentation

from models import Feed
from models.export import Signature
from models.networks import TextRecognizer, UNet
from models.photos import photos
from models.sentences import MINILM, tokenize
from models.weights import FirstOutput, timm_classifier, transformer, with_settled_norms


def photo_feed(seeded: bool) -> Feed:
    return {"image": photos()}


def sentence_feed(seeded: bool) -> Feed:
    return tokenize(seeded=seeded)


def untyped_sentence_feed(seeded: bool) -> Feed:
    return {name: rows for name, rows in sentence_feed(seeded).items() if name != "token_type_ids"}


@dataclass(frozen=True)
class Model:
    network: Callable[[bool], nn.Module]
    """Takes whether the weights are seeded, as does `calibration`."""
    forms: tuple[str, ...] = ("uint8",)
    signature: Signature = field(default_factory=Signature)
    calibration: Callable[[bool], Feed] = photo_feed
    published: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """The repository and path of each form that the hub already has as ONNX."""


CNN_FORMS = ("float", "uint8", "int8", "bn", "qoperator")
IMAGE_SIZE = {2: "height", 3: "width"}
SEQUENCE = {1: "sequence"}

MODELS = {
    "resnet18": Model(partial(timm_classifier, "resnet18.a1_in1k"), CNN_FORMS),
    "resnet50": Model(partial(timm_classifier, "resnet50.a1_in1k"), CNN_FORMS),
    "mobilenetv2": Model(partial(timm_classifier, "mobilenetv2_100.ra_in1k"), CNN_FORMS),
    "mobilenetv3": Model(partial(timm_classifier, "mobilenetv3_large_100.ra_in1k"), signature=Signature(IMAGE_SIZE)),
    "efficientnet_b0": Model(partial(timm_classifier, "efficientnet_b0.ra_in1k"), signature=Signature(IMAGE_SIZE)),
    "regnet": Model(lambda _: timm_classifier("regnety_008", seeded=True), signature=Signature(IMAGE_SIZE)),
    "lraspp": Model(
        lambda _: with_settled_norms(FirstOutput(segmentation.lraspp_mobilenet_v3_large(weights_backbone=None))),
        signature=Signature(IMAGE_SIZE, "logits", {1: "classes", **IMAGE_SIZE}),
    ),
    "unet": Model(lambda _: with_settled_norms(UNet()), signature=Signature(IMAGE_SIZE, "masks", IMAGE_SIZE)),
    "recognizer": Model(
        lambda _: with_settled_norms(TextRecognizer()), signature=Signature(IMAGE_SIZE, "probabilities", {1: "columns"})
    ),
    "googlenet": Model(
        lambda _: with_settled_norms(quantization.googlenet(aux_logits=False, init_weights=True)),
        ("torch",),
        Signature(IMAGE_SIZE),
    ),
    "minilm": Model(
        partial(transformer, "BertModel", MINILM, hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
        ("float", "dynamic", "static", "int4", "int4qdq"),
        Signature(SEQUENCE, "last_hidden_state", SEQUENCE),
        sentence_feed,
        published={"float": (MINILM, "onnx/model.onnx"), "dynamic": (MINILM, "onnx/model_quantized.onnx")},
    ),
    "distilbert": Model(
        partial(
            transformer,
            "DistilBertForSequenceClassification",
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        ),
        ("dynamic", "static"),
        Signature(SEQUENCE),
        untyped_sentence_feed,
    ),
    "vit": Model(
        partial(transformer, "ViTForImageClassification", "google/vit-base-patch16-224", num_labels=1000),
        ("dynamic", "static"),
    ),
}
