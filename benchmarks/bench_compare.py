"""`compare` and FID against plain loops, and which of several VAEs FID flags."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics.image.fid import FrechetInceptionDistance

from benchmarks.bench_mutation import load_pretrained_subject
from benchmarks.conftest import Compare
from dnnfl_fast import comparison, mutation
from dnnfl_fast.comparison.features import Inception
from dnnfl_fast.evaluation import cifar, mnist, presets
from dnnfl_fast.fingerprint import fingerprint

EPOCHS = 3
PUBLISHED_THRESHOLD = 120


@pytest.mark.parametrize(
    ("name", "count", "small_batch"), [("resnet20", 2000, 64), ("resnet50", 32, 4)]
)
def test_vote(compare: Compare, real_data: Path, name: str, count: int, small_batch: int) -> None:
    """The voters are a model, its copy and a mutant."""
    if name == "resnet20":
        model = presets.load_resnet20(real_data / "cifar10-resnet20.th")
        inputs = cifar.read_cifar(real_data / "cifar10.tar.xz")[0][:: 10_000 // count]
    else:
        model, inputs = load_pretrained_subject(name, real_data, count)
    mutant = mutation.sample(model, inputs, 1, operators="NAI", ratio=0.1)[0].apply(model)
    voters = [model, copy.deepcopy(model), mutant]
    results: dict[str, list[int]] = {}

    def run_dnnfl() -> None:
        results["dnnfl"] = [
            dispute.position for dispute in comparison.compare(voters, inputs).disputes
        ]

    @torch.inference_mode()
    def run_loop(batch_size: int) -> None:
        batches = inputs.split(batch_size)
        labels = torch.stack([torch.cat([m(batch).argmax(1) for batch in batches]) for m in voters])
        results["loop"] = (labels != labels.mode(0).values).any(0).nonzero().flatten().tolist()

    loops = {
        f"a loop in batches of {n}": functools.partial(run_loop, n) for n in (256, small_batch)
    }
    compare(run_dnnfl, loops, rounds=2, item_count=count)
    assert results["dnnfl"] == results["loop"] != []


def test_fid(compare: Compare, real_data: Path) -> None:
    images = mnist.read_mnist(real_data / "mnist-test.npz")[0][:200].view(-1, 1, 28, 28)
    real, generated = images[:100], images[100:] / 2
    results = {}

    @torch.inference_mode()
    def run_torchmetrics() -> None:
        network = Inception().eval()
        network.num_features = 2048
        metric = FrechetInceptionDistance(network)
        for batch in real.split(8):
            metric.update(batch, real=True)
        for batch in generated.split(8):
            metric.update(batch, real=False)
        results["stock"] = float(metric.compute())

    def run_dnnfl() -> None:
        results["dnnfl"] = comparison.fid(real, generated)

    compare(
        run_dnnfl,
        {"torchmetrics on the stock network": run_torchmetrics},
        rounds=1,
        item_count=len(images),
    )
    assert results["dnnfl"] == pytest.approx(results["stock"], rel=1e-3)


@dataclass(frozen=True)
class VaeConfig:
    """The healthy settings; each fault changes one."""

    latent: int = 20
    input_noise: float = 0.0
    reduction: str = "sum"
    divergence: float = 1.0
    rate: float = 1e-3


FAULTS = {
    "noise on the input": VaeConfig(input_noise=0.5),
    "latent size 2": VaeConfig(latent=2),
    "mean for sum in the loss": VaeConfig(reduction="mean"),
    "no KL term": VaeConfig(divergence=0),
    "learning rate 1e-5": VaeConfig(rate=1e-5),
}
CONFIGS = {f"healthy {seed}": VaeConfig() for seed in range(6)} | FAULTS


class Vae(nn.Module):
    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        self.config = config
        self.encode = nn.Sequential(
            nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 2 * config.latent)
        )
        self.decode = nn.Sequential(nn.Linear(config.latent, 100), nn.ReLU(), nn.Linear(100, 784))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The pixels' logits, and the KL divergence from the prior."""
        if self.config.input_noise:
            images = images + self.config.input_noise * torch.randn_like(images)
        mean, log_variance = self.encode(images).chunk(2, 1)
        code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        return self.decode(code), (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2


def train_vae(vae: Vae, images: Tensor) -> None:
    config = vae.config
    optimizer = torch.optim.Adam(vae.parameters(), config.rate, fused=True)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(images)).split(128):
            logits, divergence = vae(batch := images[rows])
            loss = F.binary_cross_entropy_with_logits(logits, batch, reduction=config.reduction)
            optimizer.zero_grad()
            (loss + config.divergence * divergence).backward()
            optimizer.step()


@pytest.fixture(scope="module")
def vaes(real_data: Path, pytestconfig: pytest.Config) -> dict[str, Vae]:
    images, trained = mnist.read_mnist(real_data / "mnist-train.npz")[0], {}
    for seed, (name, config) in enumerate(CONFIGS.items()):
        torch.manual_seed(seed)
        vae = trained[name] = Vae(config)
        path = pytestconfig.cache.mkdir("vaes") / fingerprint(seed, config, EPOCHS, vae)
        if not path.exists():
            train_vae(vae, images)
            save_file(vae.state_dict(), path)
        vae.load_state_dict(load_file(path))
    return trained


@pytest.mark.parametrize(
    ("features", "count", "mode"),
    [("mlp", 5000, "reconstructed"), ("mlp", 5000, "sampled"), ("inception", 100, "reconstructed")],
)
def test_vaes(
    vaes: dict[str, Vae],
    real_data: Path,
    note: Callable[[str], None],
    features: str,
    count: int,
    mode: str,
) -> None:
    test = mnist.read_mnist(real_data / "mnist-test.npz")[0]
    real, prompts = test[0::2][:count], test[1::2][:count]

    @torch.no_grad()
    def generate_images(vae: Vae) -> Tensor:
        codes = torch.randn(count, vae.config.latent)
        logits = vae.decode(codes) if mode == "sampled" else vae(prompts)[0]
        return logits.sigmoid().view(-1, 1, 28, 28)

    options = {}
    if features == "mlp":
        classifier = mnist.load_trained_mlp(*mnist.read_mnist(real_data / "mnist-train.npz"))
        options = {"features": nn.Sequential(nn.Flatten(), classifier), "layers": "1.relu2"}
    torch.manual_seed(0)
    generated = {name: generate_images(vae) for name, vae in vaes.items()}
    result = comparison.compare_generators(generated, real.view(-1, 1, 28, 28), **options)
    note(f"{count} {mode} images; {result.notes['features']}; threshold {result.threshold:.1f}")
    for distance in result.distances:
        is_above_threshold = features == "inception" and distance.fid > PUBLISHED_THRESHOLD
        suffix = (
            ", flagged" * distance.flagged + f", above {PUBLISHED_THRESHOLD}" * is_above_threshold
        )
        note(f"    {distance.name}: {distance.fid:.1f}{suffix}")
    assert result.flagged and set(result.flagged) <= set(FAULTS)
