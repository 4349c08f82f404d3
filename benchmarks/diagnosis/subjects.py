"""The healthy classifiers of the benchmark, each with its labelled inputs."""

import itertools
import random
from dataclasses import dataclass, field
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import functional as transforms

from benchmarks.diagnosis import trained
from benchmarks.diagnosis.held_out_models import get_training_setup
from dnnfl_fast.evaluation import causes, cifar, presets

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ENCODER_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_CIFAR_OPTIONS = {"normalize": (cifar.RECIPE.mean, cifar.RECIPE.std)}


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    inputs: Tensor
    labels: Tensor
    options: dict[str, Any] = field(default_factory=dict)


def load_subject(name: str, seed: int) -> Subject:
    """Load a small model by name, `resnet20`, `distilbert`, `minilm` or `TIMM_NAME@SIZE[xCOUNT]`.

    Seeds below 100, seeds below 200 and the others take their images from three disjoint parts.
    """
    part = min(seed // 100, 2)
    if name == "distilbert":
        return _load_sentiment_subject(seed)
    if name == "minilm":
        return _load_probe_subject(seed)
    if "@" in name:
        return _load_imagenet_subject(*name.split("@"), part)
    dataset = "mnist" if name.startswith("mnist") else "cifar"
    count = 400 if name == "resnet20" else 1000
    start = (0, 5000, 7500)[part]
    inputs, labels = (t[start:][:count].clone() for t in trained.load_dataset(dataset, "test"))
    if name == "resnet20":
        # The checkpoint's statistics are those of the lossless images, not of these JPEG files.
        model = causes.reestimate_statistics(
            presets.load_resnet20(trained.get_data_path("cifar10-resnet20.th")),
            trained.load_dataset("cifar", "train")[0][:512],
        )
    else:
        model = trained.load_trained_model(name, seed, *get_training_setup(name))
    return Subject(model, inputs, labels, _CIFAR_OPTIONS if dataset == "cifar" else {})


def _load_imagenet_subject(name: str, shape: str, part: int) -> Subject:
    """Photographs of distinct classes: 125 in parts 0 and 1, and 250 in part 2.

    `shape` is their size in pixels, followed by `xCOUNT` to keep only the first `COUNT`.
    """

    def read_images() -> tuple[Tensor, Tensor]:
        paths = sorted(trained.get_data_path("imagenet500").glob("*/*"))
        paths = paths[part::4] + (paths[3::4] if part == 2 else [])
        images = (Image.open(path).convert("RGB") for path in paths)
        crops = (
            transforms.center_crop(transforms.resize(i, pixels * 8 // 7), pixels) for i in images
        )
        synsets = timm.data.ImageNetInfo().label_names()
        labels = torch.tensor([synsets.index(path.parent.name) for path in paths])
        return torch.stack(list(map(transforms.pil_to_tensor, crops))), labels

    size, _, count = shape.partition("x")
    pixels, rows = int(size), slice(int(count) if count else None)
    options = {"img_size": pixels} if "patch16" in name else {}
    model = timm.create_model(name, pretrained=True, **options).eval()
    images, labels = trained.load_cached(f"imagenet-{size}-{part}", read_images)
    normalization = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    inputs = transforms.normalize(images[rows] / 255, *normalization)
    return Subject(model, inputs, labels[rows], {"normalize": normalization})


def _load_sentiment_subject(seed: int, name: str = SENTIMENT_MODEL) -> Subject:
    """128 generated reviews of eight words, labelled by the adjective that gives the opinion."""
    import transformers

    adjectives = (
        ("weak", "boring", "flat", "silly", "tired", "shallow", "slow", "messy"),
        ("strong", "funny", "fresh", "smart", "lively", "touching", "elegant", "gripping"),
    )
    templates = (
        "the {noun} looks {other} but is really {opinion}",
        "a {other} start , then a {opinion} {noun}",
        "this {noun} is not {other} , just {opinion}",
        "i found the whole {noun} rather {opinion} .",
    )
    nouns = ("movie", "plot", "acting", "ending", "dialogue", "score")
    rows = [
        (template.format(noun=noun, opinion=opinion, other=other), label)
        for label in (0, 1)
        for template, noun, opinion, other in itertools.product(
            templates, nouns, adjectives[label], adjectives[1 - label]
        )
    ]
    texts, labels = zip(*random.Random(seed).sample(rows, 128), strict=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    token_ids = tokenizer(list(texts), return_tensors="pt")["input_ids"]
    return Subject(model.eval(), token_ids, torch.tensor(labels))


@torch.no_grad()
def _load_probe_subject(seed: int) -> Subject:
    """A pretrained encoder whose classifier is fitted by ridge regression on other reviews."""
    training = _load_sentiment_subject(seed + 1, ENCODER_MODEL)
    features = training.model.bert(training.inputs).pooler_output
    mean, scale = features.mean(0), features.std(0).mean()
    features = (features - mean) / scale
    targets = 4 * nn.functional.one_hot(training.labels) - 2.0
    gram = features.T @ features + len(features) * torch.eye(len(mean))
    weight = torch.linalg.solve(gram, features.T @ targets).T / scale
    subject = _load_sentiment_subject(seed, ENCODER_MODEL)
    subject.model.classifier.load_state_dict({"weight": weight, "bias": -weight @ mean})
    return subject
