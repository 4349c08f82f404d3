"""The result of repairing a quantized model."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from dnnfl_fast.data import Skipped
from dnnfl_fast.diagnosis.quantizers import QuantizerSuspect
from dnnfl_fast.errors import InputError
from dnnfl_fast.files import PathLike
from dnnfl_fast.quantization import Backend
from dnnfl_fast.repairs.result import validate_checkpoint_path
from dnnfl_fast.reported import Reported


@dataclass(frozen=True)
class SearchPoint:
    """One model that the search ran."""

    float_share: float
    """The fraction of the quantized operations that it runs in floating point."""
    adjusted_count: int
    accuracy: float
    """On the inputs of the search."""


@dataclass(frozen=True)
class ModelCost:
    size: int
    """In bytes, when saved."""
    latency: float
    """The seconds for one input, or for one batch if its size is fixed."""


@dataclass(frozen=True, eq=False)
class QuantizationRepair(Reported):
    """The smallest change found that brings a quantized model within `max_drop` of its source."""

    reporter = "quantization"

    summary: str
    repaired: bool
    """Whether `model` meets the target on the held-out inputs. If not, it is the best found."""
    model: nn.Module = field(repr=False)
    """Independent of the given model, and of the same format."""
    max_drop: float
    metric: str
    """What `before`, `after` and `reference` are: "agreement", "accuracy" or "pass rate"."""
    before: float
    after: float
    reference: float
    """The reference's own result on the held-out inputs."""
    removed: list[str]
    """The names of the removed quantizers."""
    narrowed: list[str]
    """The names of the quantizers with a narrower range."""
    equalized: list[str]
    """Those with a scale for each channel, which adjacent layers absorb into their weights."""
    rerounded: list[str]
    """The weights that are rounded to other integers, to cancel their mean error."""
    nodes_to_exclude: list[str]
    """The nodes or modules to leave in float to meet the target without adjustments."""
    float_nodes: list[str]
    """Those that `model` itself runs in floating point."""
    ranges: dict[str, tuple[float, float]]
    """The narrower ranges, by the name of the ONNX tensor, or of the node that computes it."""
    quantizer_count: int
    operation_count: int
    """The number of operations that the given model runs quantized."""
    suspects: list[QuantizerSuspect] = field(repr=False)
    """The changed quantizers, the most harmful first."""
    curve: list[SearchPoint] = field(repr=False)
    costs: dict[str, ModelCost]
    """For `before` and `after`."""
    inputs: dict[str, int]
    """The numbers of `search` and `held_out` inputs."""
    notes: dict[str, str] = field(repr=False)
    skipped: list[Skipped] = field(repr=False)
    backend: Backend = field(repr=False)

    @property
    def suffix(self) -> str:
        """The suffix of the file that `save` writes: .onnx, .pt2, or .pt for a pickled module."""
        return self.backend.suffix

    def save(self, path: PathLike) -> None:
        """Write `model`.

        Args:
            path: A file that does not exist yet, whose name ends in `suffix`.
        """
        target = Path(path)
        if target.suffix != self.suffix:
            raise InputError(f"the file's name must end in {self.suffix}, got {target}")
        validate_checkpoint_path(target, {})
        if not target.parent.is_dir():
            raise InputError(f"no such directory: {target.parent}")
        with tempfile.TemporaryDirectory(".partial", ".dnnfl.", target.parent) as directory:
            self.backend.save(self.model, Path(directory) / target.name)
            # External data first, so that the model never refers to a missing file.
            staged_paths = sorted(Path(directory).iterdir(), reverse=True)
            for staged in staged_paths:
                validate_checkpoint_path(target.with_name(staged.name), {})
            for staged in staged_paths:
                staged.rename(target.with_name(staged.name))
