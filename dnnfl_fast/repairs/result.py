"""The result of a repair, and its checkpoint."""

import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from dnnfl_fast.data import Skipped
from dnnfl_fast.errors import InputError
from dnnfl_fast.files import PathLike, write_atomically
from dnnfl_fast.repairs.targets import Location
from dnnfl_fast.reported import Reported
from dnnfl_fast.runtime import copy_model

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RemedyOutcome:
    """The effect on the held-out inputs of the remedy that did best on the validation inputs."""

    actions: tuple[str, ...]
    """In order, of "edit", "statistics" and "retraining"; empty if none of them helped."""
    accuracy: float
    """The fraction of the tests that pass."""
    fixed: int
    broken: int
    rate: float | None
    """The learning rate, relative to the size of the weights, if it retrained."""
    loss: float
    """The mean loss."""


@dataclass(frozen=True)
class SliceEffect:
    """Rates on a slice's held-out inputs, all of which fail without a repair, and on others."""

    error: float
    same_class: float
    """The fraction that keeps its wrong class: for a backdoor, the attack's success."""
    clean_accuracy: float
    """On the held-out inputs outside the slice."""


@dataclass(frozen=True, eq=False)
class Repair(Reported):
    """New weights for the suspects, if they help, and their effect on held-out inputs."""

    reporter = "repair"

    summary: str
    verdict: str | None
    """The verdict of the diagnosis; None if the suspects were given."""
    suspects: list[Location]
    inputs: dict[str, int]
    """The numbers of `training`, `validation` and `held_out` inputs."""
    steps: int
    before: float
    """The fraction of the held-out tests that pass without a repair."""
    loss_before: float
    """The mean loss on the held-out inputs without a repair."""
    metric: str
    """What `before` and `after` are: "accuracy" for a classifier, else "pass rate"."""
    task: str | None
    """The name of the task; None for a numerical comparison with a reference."""
    notes: dict[str, str]
    outcome: RemedyOutcome | None = None
    """None if there was nothing to repair."""
    baselines: dict[str, RemedyOutcome] = field(default_factory=dict)
    """The same search on `random_units`, and on every weight as `fine_tuning`."""
    slice_effects: dict[str, SliceEffect] = field(default_factory=dict)
    """If a slice was repaired: `before` it, with the `suspects` retrained, and each baseline."""
    skipped: list[Skipped] = field(default_factory=list, repr=False)
    """The sampled files that could not be read."""
    state_dict: dict[str, Any] | None = field(default=None, repr=False)
    """Of the whole repaired model, on the CPU; None unless it improves the held-out result."""

    @property
    def repaired(self) -> bool:
        return self.state_dict is not None

    @property
    def after(self) -> float:
        """The fraction of held-out tests that pass with the repair; `before` if there is none."""
        return self.outcome.accuracy if self.outcome and self.repaired else self.before

    @property
    def loss_after(self) -> float:
        """The mean held-out loss with the repair; `loss_before` if there is none."""
        return self.outcome.loss if self.outcome and self.repaired else self.loss_before

    def apply(self, model: nn.Module) -> nn.Module:
        """Return an independent copy of `model` with the repaired weights.

        Args:
            model: The model that was repaired, or one with the same state_dict keys.
        """
        state, repaired = self._require_state_dict(), copy_model(model)
        repaired.load_state_dict(state)
        return repaired

    def save(self, path: PathLike) -> None:
        """Write the repaired state_dict.

        Args:
            path: A .safetensors file that does not exist yet.
        """
        state, target = self._require_state_dict(), Path(path)
        if target.suffix != ".safetensors":
            raise InputError(f"the checkpoint's name must end in .safetensors, got {target}")
        validate_checkpoint_path(target, state)
        # The format refuses shared memory, so a tied tensor is stored under each of its keys.
        tensors = {key: t.clone(memory_format=torch.contiguous_format) for key, t in state.items()}
        metadata = {"format": "pt", "format_version": str(FORMAT_VERSION)}
        staged = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
        try:
            write_atomically(staged, safetensors.torch.save(tensors, metadata))
            try:
                os.link(staged, target)  # Unlike a rename, it fails if the name has been taken.
            except OSError:
                validate_checkpoint_path(target, state)
                staged.rename(target)  # This file system has no hard links.
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(target)) from error
        finally:
            staged.unlink(missing_ok=True)

    def _require_state_dict(self) -> dict[str, Any]:
        if self.state_dict is None:
            raise InputError(f"there is no repair: {self.summary}")
        return self.state_dict


def validate_checkpoint_path(path: Path, state: dict[str, Any]) -> None:
    """Refuse a checkpoint that would replace a file, or that safetensors cannot hold."""
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and a repair never overwrites: choose another path")
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.is_quantized:
            raise InputError(
                f"safetensors cannot hold the model's {key!r}: "
                "repair the float model, or use torch.save on dnnfl.repair(...).state_dict"
            )
