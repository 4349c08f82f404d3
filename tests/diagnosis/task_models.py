"""A small trained model for each task, with test data from its training distribution."""

import collections
import copy
import functools

import torch
from torch import nn
from torch.nn import functional as F

from dnnfl_fast.tasks import LanguageModel

FEATURE_COUNT, WIDTH, VOCABULARY_SIZE = 6, 24, 20
PROJECTION = torch.randn(FEATURE_COUNT, 4, generator=torch.Generator().manual_seed(0))


class TwoInputs(nn.Module):
    """A classifier with a second, unused output."""

    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(FEATURE_COUNT, WIDTH), nn.Linear(WIDTH, 4)

    def forward(self, left, right):
        features = self.hidden(torch.cat([left, right], 1)).relu()
        return {"logits": self.head(features), "features": features}


class BigramModel(nn.Module):
    """A causal language model whose last token is masked with -inf."""

    def __init__(self):
        super().__init__()
        self.embedding, self.hidden = nn.Embedding(VOCABULARY_SIZE, 8), nn.Linear(8, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY_SIZE + 1)
        self.register_buffer("mask", F.pad(torch.zeros(VOCABULARY_SIZE), (0, 1), value=-torch.inf))

    def forward(self, input_ids, attention_mask):
        return self.head(self.hidden(self.embedding(input_ids)).relu()) + self.mask


class OneBoxDetector(nn.Module):
    """Returns one box of fixed size per image, in torchvision's format."""

    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Conv2d(FEATURE_COUNT, WIDTH, 1), nn.Conv2d(WIDTH, 2, 1)

    def predict_centers(self, images):
        return self.head(self.hidden(images).relu()).flatten(1)

    def forward(self, images):
        return [
            box | {"scores": images.new_ones(1)}
            for box in create_boxes(self.predict_centers(images))
        ]


def create_boxes(centers):
    corners = torch.cat([centers + 20, centers + 23], 1) / 50
    return [{"boxes": box[None], "labels": box.new_ones(1).long()} for box in corners]


def build_network(layer_type, *arguments, output_count):
    hidden = layer_type(FEATURE_COUNT, WIDTH, *arguments)
    head = layer_type(WIDTH, output_count, *arguments)
    return nn.Sequential(collections.OrderedDict(hidden=hidden, relu=nn.ReLU(), head=head))


def generate_data(name, count, seed):
    """Return inputs and noisy labels."""
    generator = torch.Generator().manual_seed(seed)
    if name == "language-model":
        steps = torch.where(torch.rand(count, 6, generator=generator) < 0.6, 1, 3)
        starts = torch.randint(VOCABULARY_SIZE, (count, 1), generator=generator)
        tokens = (starts + steps.cumsum(1)) % VOCABULARY_SIZE
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}, tokens
    shape = (count, 2, 2) if name == "segmentation" else (count,)
    inputs = torch.randn(*shape, FEATURE_COUNT, generator=generator)
    values = inputs @ PROJECTION + 0.4 * torch.randn(*shape, 4, generator=generator)
    if name == "two-inputs":
        return {"left": inputs[:, :3], "right": inputs[:, 3:]}, values.argmax(1)
    if name == "segmentation":
        return inputs.movedim(-1, 1), values.argmax(-1)
    if name == "detection":
        return inputs[:, :, None, None], create_boxes(values[:, :2])
    labels = {
        "embedding": values,
        "binary": (values[:, 0] > 0).long(),
        "multilabel": (values > 0).long(),
        "regression": values[:, :1],
    }
    return inputs, labels[name]


def compute_training_loss(name, model, inputs, labels):
    if name == "language-model":
        return F.cross_entropy(model(**inputs)[:, :-1].mT, labels[:, 1:])
    if name == "two-inputs":
        return F.cross_entropy(model(**inputs)["logits"], labels)
    if name in ("binary", "multilabel"):
        outputs = model(inputs)
        return F.binary_cross_entropy_with_logits(outputs, labels.float().view_as(outputs))
    if name == "detection":
        centers = torch.cat([label["boxes"] for label in labels])[:, :2] * 50 - 20
        return F.mse_loss(model.predict_centers(inputs), centers)
    return (F.cross_entropy if name == "segmentation" else F.mse_loss)(model(inputs), labels)


BUILDERS = {
    "binary": lambda: build_network(nn.Linear, output_count=1),
    "multilabel": lambda: build_network(nn.Linear, output_count=4),
    "regression": lambda: build_network(nn.Linear, output_count=1),
    "segmentation": lambda: build_network(nn.Conv2d, 1, output_count=4),
    "embedding": lambda: build_network(nn.Linear, output_count=4),
    "detection": OneBoxDetector,
    "language-model": BigramModel,
    "two-inputs": TwoInputs,
}


@functools.cache
def _train_model(name, seed):
    torch.manual_seed(seed)
    model, (inputs, labels) = BUILDERS[name](), generate_data(name, 512, 100 + seed)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        compute_training_loss(name, model, inputs, labels).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def get_trained_model(name, seed=0):
    return copy.deepcopy(_train_model(name, seed))


def get_task(name):
    if name == "language-model":
        return LanguageModel(min_accuracy=0.3)
    return "classification" if name == "two-inputs" else name


def scale_hidden_unit(model, factor=40):
    """Scale the weights of the hidden unit that the head uses most, and return its index."""
    unit = int(model.head.weight.flatten(1).norm(dim=0).argmax())
    model.hidden.weight[unit] *= factor
    return unit
