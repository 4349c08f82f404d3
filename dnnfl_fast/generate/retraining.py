"""Fine-tuning a copy of a model on labeled inputs, with the training loop of `repair`."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor, nn

from dnnfl_fast import oracles, training
from dnnfl_fast.data import Batch, are_all_finite
from dnnfl_fast.data.batches import convert_to_batch
from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.generate.findings import Findings
from dnnfl_fast.generate.pixels import get_example_inputs, require_tensor
from dnnfl_fast.graph import select_sites
from dnnfl_fast.graph.units import get_model_state
from dnnfl_fast.harness import Harness, Options, disable_oracles, map_batches, open_harness
from dnnfl_fast.runtime import copy_model

EPOCHS = 5
RATE = 0.004
_BATCH_SIZE = 32
_MAX_BYTES = 8 << 30


class Examples(NamedTuple):
    """Preprocessed inputs and their class indices, which are negative where unknown."""

    inputs: Tensor
    labels: Tensor

    def select_rows(self, index: slice | Tensor) -> "Examples":
        return Examples(self.inputs[index], self.labels[index])


def concatenate_examples(parts: Sequence[Examples]) -> Examples:
    if len(shapes := {tuple(part.inputs.shape[1:]) for part in parts}) > 1:
        raise InputError(
            f"retraining needs inputs of one shape, got {min(shapes)} and {max(shapes)}"
        )
    return Examples(
        *(
            torch.cat([tensor.to(column[0]) for tensor in column])
            for column in zip(*parts, strict=True)
        )
    )


def enable_label_checks(options: Options) -> Options:
    """Return `options` for reading data and validating its labels, if it has any."""
    return disable_oracles(options) | {"oracle": oracles.Labels()}


def load_examples(harness: Harness, *extra: Examples) -> Examples:
    """Load all of the data, followed by `extra`, onto the model's device."""
    parts: list[Examples] = []
    examples = get_example_inputs(harness)
    harness.require_classes("retraining")
    count, row_bytes = 0, examples[0].nbytes

    def check_memory_limit(row_count: int) -> None:
        if row_count * row_bytes > _MAX_BYTES:
            raise InputError(
                f"retraining holds its inputs in memory, up to {_MAX_BYTES >> 30} GiB, which is "
                f"{_MAX_BYTES // row_bytes:,} inputs of this size: pass a subset"
            )

    def read_batch(batch: Batch) -> Examples:
        inputs = require_tensor(batch.inputs).to(examples.dtype)
        if batch.labels is None:
            return Examples(inputs, inputs.new_full((len(inputs),), -1, dtype=torch.int64))
        return Examples(inputs, require_tensor(batch.labels).flatten().long())

    check_memory_limit(harness.source.size or 0)
    for part in map_batches(harness, read_batch):
        parts.append(part)
        check_memory_limit(count := count + len(part.inputs))
    return concatenate_examples([*parts, *extra])


def retrain(
    model: nn.Module,
    data: Any,
    extra: Findings | tuple[Tensor, Tensor] | None = None,
    *,
    epochs: int = EPOCHS,
    rate: float = RATE,
    statistics: bool = False,
    seed: int = 0,
    **options: Unpack[Options],
) -> nn.Module:
    """Fine-tune a copy of the model with Adam.

    Args:
        model: A classifier. It is not modified.
        data: Labeled data, in any form that `localize` accepts. It is loaded into memory.
        extra: Further training data: findings, or preprocessed (inputs, labels).
        epochs: The number of passes over `data` and `extra`.
        rate: The learning rate relative to each tensor's typical magnitude. It decays to zero.
        statistics: Whether batch normalization updates its running statistics.
        seed: Seeds the order of the batches.
        **options: As for `localize`. `batch_size` is 32 by default, and `layers` selects the
            modules to train.

    Returns:
        The fine-tuned copy, in eval mode.
    """
    validate_training_options(epochs, rate, seed, options)
    copy = copy_model(model).eval()
    state = get_model_state(copy)
    with open_harness(copy, data, enable_label_checks(options)) as harness:
        if not harness.source.labelled:
            raise InputError("retraining needs labels, and the data has none")
        rows = _select_trainable_rows(harness, state, statistics)
        inputs, labels = load_examples(harness, *_convert_extra(harness, extra))
        # One non-finite input would make the gradient of its whole batch NaN.
        if not are_all_finite(inputs):
            raise InputError("some inputs contain NaN or infinity: remove them")
        batch_size = options.get("batch_size") or _BATCH_SIZE
        network = training.Network(
            copy, harness.trace, inputs, rows, batch_size, harness.settings.exact
        )
        steps = epochs * max(1, len(inputs) // batch_size)
        weights = training.retrain(
            network,
            labels,
            rows,
            steps=steps,
            rate=rate,
            batch_size=batch_size,
            seed=seed,
            progress=options.get("progress"),
        )
        changes = {
            key: weights[borrowed]
            for key, borrowed in get_model_state(copy).items()
            if borrowed in weights
        }
    with torch.no_grad():
        for key, new in changes.items():
            state[key].copy_(new)
    return copy


def validate_training_options(epochs: int, rate: float, seed: int, options: Options) -> None:
    if options.get("precision"):
        raise InputError(
            "retraining keeps the model's own precision, so it does not accept precision="
        )
    require_count("epochs", epochs)
    require_count("seed", seed, least=0)
    if not isinstance(rate, numbers.Real) or not 0 < rate < math.inf:
        raise InputError(f"rate must be a positive number, got {rate!r}")


def _select_trainable_rows(
    harness: Harness, state: dict[str, Tensor], statistics: bool
) -> training.Rows:
    """Select the tensors to train. Parameters without `requires_grad` stay frozen."""
    model, layers = harness.model, harness.options.get("layers")
    prefixes: tuple[str, ...] = ("",)
    if layers is not None:
        sites = select_sites(model, harness.trace, layers)
        prefixes = tuple(f"{site.name.partition('#')[0]}." for site in sites)
    selected = {
        key: borrowed
        for key, borrowed in get_model_state(model).items()
        if key in state and key.startswith(prefixes)
    }
    trained = [borrowed for key, borrowed in selected.items() if state[key].requires_grad]
    if not trained:
        where = "the model" if layers is None else "the chosen layers"
        raise InputError(f"no weight of {where} has requires_grad, so there is nothing to retrain")
    buffers = [borrowed for borrowed in selected.values() if not isinstance(borrowed, nn.Parameter)]
    return dict.fromkeys(trained + buffers if statistics else trained)


def _convert_extra(
    harness: Harness, extra: Findings | tuple[Tensor, Tensor] | None
) -> list[Examples]:
    if extra is None:
        return []
    pair = (extra.inputs, extra.labels) if isinstance(extra, Findings) else extra
    if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[1] is None:
        raise InputError("extra must be findings, or (inputs, labels)")
    if not len(batch := convert_to_batch(pair)):
        return []
    harness.check(batch)
    assert batch.labels is not None
    return [Examples(require_tensor(batch.inputs), require_tensor(batch.labels).flatten().long())]
