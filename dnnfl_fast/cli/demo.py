"""dnnfl demo"""

from argparse import Namespace

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from dnnfl_fast.api import localize, repair
from dnnfl_fast.cli import output
from dnnfl_fast.mutation import predict, sample
from dnnfl_fast.report.terminal import create_console

_TRAINING_COUNT = 1000
_WIDTH = 12


class DigitNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, _WIDTH, 3, padding=1)
        self.conv2 = nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1, stride=2)
        self.relu1, self.relu2 = nn.ReLU(), nn.ReLU()
        self.head = nn.Linear(_WIDTH * 4 * 4, 10)

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.head(
            self.relu2(self.conv2(self.relu1(self.conv1(images)))).flatten(1)
        )
        return scores


def run(arguments: Namespace) -> int:
    print_line = create_console(stderr=arguments.json).print
    output.prepare_output(arguments)
    torch.manual_seed(0)
    images, labels = _load_shuffled_digits()
    model = _train_model(images[:_TRAINING_COUNT], labels[:_TRAINING_COUNT])
    test_set = images[_TRAINING_COUNT:], labels[_TRAINING_COUNT:]
    accuracy = _compute_accuracy(model, *test_set)
    print_line(f"Trained a small CNN on {_TRAINING_COUNT:,} digits: {accuracy:.1%} right.")
    # Negate the channel whose inversion lowers the training accuracy most.
    mutants = sample(model, images, _WIDTH, operators="NAI", layers="conv2")
    correct_counts = (
        predict(model, mutants, images[:_TRAINING_COUNT]) == labels[:_TRAINING_COUNT]
    ).sum(1)
    mutant = mutants[int(correct_counts.argmin())]
    model = mutant.apply(model)
    accuracy = _compute_accuracy(model, *test_set)
    print_line(f"Negated channel {mutant.units[0]} of conv2: {accuracy:.1%} right.\n")
    output.present(localize(model, test_set), arguments)
    print_line(f"\n{repair(model, test_set, baselines=False).summary}")
    return 0


def _load_shuffled_digits() -> tuple[Tensor, Tensor]:
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.from_numpy(digits.images).float()[:, None] / 16
    return images[order], torch.from_numpy(digits.target)[order]


def _train_model(images: Tensor, labels: Tensor) -> nn.Module:
    model = DigitNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(12):
        for rows in torch.randperm(len(images)).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    return model.eval()


def _compute_accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    with torch.no_grad():
        return float((model(images).argmax(1) == labels).float().mean())
