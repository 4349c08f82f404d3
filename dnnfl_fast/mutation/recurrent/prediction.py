"""Many recurrent mutants' outputs, and the killing scores."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from dnnfl_fast import models
from dnnfl_fast.data.batches import convert_to_batch
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph.calling import call_model, get_main_output, wrap_model_errors
from dnnfl_fast.mutation.recurrent.calls import (
    CallHandler,
    RecurrentCall,
    RecurrentLayer,
    RecurrentOverride,
    get_recurrent_layer,
)
from dnnfl_fast.mutation.recurrent.mutant import RecurrentMutant, collect_cell_faults
from dnnfl_fast.mutation.recurrent.stepping import CellFaults, SteppedCall
from dnnfl_fast.mutation.scores import label_change_rate, predict_labels, require_valid_labels
from dnnfl_fast.mutation.tracing import move_to_model
from dnnfl_fast.runtime.batching import MAX_TENSOR
from dnnfl_fast.runtime.transfers import upload_indices
from dnnfl_fast.trees import Tensors, TensorTree, map_tensors

Mutants = Sequence[RecurrentMutant]

BATCH_SIZE = 128
# On a GPU a step is bound by kernel launches, which cost the same for any batch size.
_GPU_BATCH_SIZE = 1024
_MAX_GROUP_SIZE = 128
# The maximum number of hidden units per step of a group, so that its gates fit in a CPU cache.
_GROUP_UNITS = 1 << 17


def predict(
    model: nn.Module, mutants: Mutants, inputs: Tensors, mask: Tensor | None = None
) -> Tensor:
    """Compute each mutant's label for each input.

    The labels equal those of `mutant.apply(model)` in eval mode, within rounding.

    Args:
        model: The original classifier. It is not modified.
        mutants: From `sample`.
        inputs: A batch-first tensor.
        mask: Bool, (inputs, steps), False at padding, where no mutant acts. A model that packs its
            inputs needs no mask.

    Returns:
        The labels, (mutants, inputs), on the device of `inputs`.
    """
    return _evaluate_mutants(model, mutants, inputs, mask, _compute_labels)[0]


def ks1(model: nn.Module, mutants: Mutants, inputs: Tensors, mask: Tensor | None = None) -> Tensor:
    """Compute the input-level killing score. The arguments are those of `predict`.

    Returns:
        For each input, the fraction of `mutants` whose label differs from the model's.
    """
    return label_change_rate(*_evaluate_mutants(model, mutants, inputs, mask, _compute_labels))


def ks2(model: nn.Module, mutants: Mutants, inputs: Tensors, mask: Tensor | None = None) -> Tensor:
    """Compute the step-level killing score. The arguments are those of `predict`.

    Returns:
        (inputs, steps): the mean of ‖p_mutant − p_model‖₁ over the mutants that act at a step,
        where p is the softmax of the outputs unless they are probabilities already. Steps without
        mutants are NaN. The last column is the last step with a mutant.
    """
    _require_mutants(mutants)
    if not (step_mutations := [mutant for mutant in mutants if mutant.time is not None]):
        raise InputError("ks2 requires mutants that act at a step, and WGF and WPR do not")
    distances = _evaluate_mutants(model, step_mutations, inputs, mask, _compute_l1_distance)[0]
    times = torch.tensor([mutant.time for mutant in step_mutations], device=distances.device)
    counts = times.bincount()
    sums = distances.new_zeros((len(counts), distances.shape[1])).index_add_(0, times, distances)
    return sums.T / counts


def _compute_labels(scores: Tensor, original: Tensor) -> Tensor:
    return predict_labels(scores)


def _compute_l1_distance(scores: Tensor, original: Tensor) -> Tensor:
    tolerance = max(1e-4, 2 * torch.finfo(original.dtype).eps)
    scores, original = scores.float(), original.float()
    are_logits = (original < 0).any() | ((original.sum(1) - 1).abs() >= tolerance).any()
    scores, original = (
        tensor.softmax(-1).where(are_logits, tensor) for tensor in (scores, original)
    )
    return (scores - original).abs().sum(-1)


def _require_mutants(mutants: object) -> None:
    is_valid = isinstance(mutants, Sequence) and all(
        isinstance(m, RecurrentMutant) for m in mutants
    )
    if not is_valid or not mutants:
        raise InputError(f"mutants must be one or more RecurrentMutant, got {mutants!r:.80}")


def validate_inputs(inputs: Tensors, mask: Tensor | None) -> Tensors:
    """Return `inputs` as non-empty tensors, after checking that `mask` has a row per input."""
    if isinstance(inputs, Tensor | np.ndarray):
        inputs = convert_to_batch((inputs,)).inputs
    elif not isinstance(inputs, TensorTree):
        raise InputError(f"inputs must be one tensor, got {type(inputs).__name__}")
    if not len(inputs):
        raise InputError("inputs is empty")
    is_valid = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.ndim == 2
    if mask is not None and not (is_valid and len(mask) == len(inputs)):
        raise InputError(f"mask must be a bool tensor of shape ({len(inputs)}, steps)")
    return inputs


def measure_sequence_lengths(
    model: nn.Module, names: Iterable[str], inputs: Tensors
) -> Counter[str]:
    """Return the maximum number of steps that each module in `names` runs on `inputs`."""
    max_lengths: Counter[str] = Counter()

    def create_recorder(name: str, layer: RecurrentLayer) -> CallHandler:
        def record_length(call: RecurrentCall) -> None:
            max_lengths[name] = max(max_lengths[name], len(call.sizes))

        return record_length

    with models.borrowed(model) as borrowed:
        for name in names:
            RecurrentOverride(name, partial(create_recorder, name)).install(borrowed)
        for start in range(0, len(inputs), BATCH_SIZE):
            batch = inputs[start : start + BATCH_SIZE]
            run_model(borrowed, move_to_model(borrowed, batch))
    return max_lengths


def _choose_batch_size(model: nn.Module, names: Iterable[str], inputs: Tensors) -> int:
    """Return a batch size for which the gates and states of all steps fit the memory budget."""
    if len(inputs) == 1:
        return 1
    steps = measure_sequence_lengths(model, names, inputs[:1])
    state_size = sum(
        count * get_recurrent_layer(model, name).hidden_size for name, count in steps.items()
    )
    device = models.get_device_and_dtype(model)[0]
    limit = BATCH_SIZE if device.type == "cpu" else _GPU_BATCH_SIZE
    return min(limit, MAX_TENSOR.count_rows(device, state_size))


def _evaluate_mutants(
    model: nn.Module,
    mutants: Mutants,
    inputs: Tensors,
    mask: Tensor | None,
    measure: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """Return `measure(scores, original_scores)` as (mutants, inputs), and for the original."""
    _require_mutants(mutants)
    inputs, columns = validate_inputs(inputs, mask), []
    with models.borrowed(models.unwrap_model(model)) as borrowed:
        names = {mutant.layer for mutant in mutants}
        size = _choose_batch_size(borrowed, names, inputs)
        interceptors = {name: _LayerInterceptor(borrowed, name) for name in names}
        groups: list[tuple[str, list[int], CellFaults]] = []
        for start in range(0, len(inputs), size):
            batch = move_to_model(borrowed, inputs[start : start + size])
            for interceptor in interceptors.values():
                interceptor.original = None
            original = compute_class_scores(borrowed, batch)
            steps = max(interceptor.steps for interceptor in interceptors.values())
            if mask is not None and mask.shape[1] < steps:
                raise InputError(f"mask has {mask.shape[1]} steps, but the model runs {steps}")
            groups = groups or _group_mutants(mutants, interceptors, len(batch))
            results = measure(original, original).repeat(len(mutants) + 1, 1)
            for name, positions, faults in groups:
                activations = interceptors[name].activate_mutants(
                    faults, [mutants[n] for n in positions]
                )
                scores = torch.stack([run_model(borrowed, batch) for _ in activations])
                results[upload_indices(positions, results.device)] = measure(scores, original)
            if mask is not None:
                _restore_padded_steps(
                    results, mutants, mask[start : start + size].to(results.device)
                )
            columns.append(results.to(inputs.device))
    table = torch.cat(columns, 1)
    return table[:-1], table[-1]


def _restore_padded_steps(results: Tensor, mutants: Mutants, mask: Tensor) -> None:
    for position, mutant in enumerate(mutants):
        if mutant.time is not None and mutant.time < mask.shape[1]:
            results[position] = results[position].where(mask[:, mutant.time], results[-1])


def compute_class_scores(model: nn.Module, batch: Tensors) -> Tensor:
    """Run a borrowed, unmutated `model`, and check that it returns class scores without NaN."""
    outputs = run_model(model, batch)
    if outputs.ndim != 2 or len(outputs) != len(batch) or outputs.shape[1] < 2:
        raise InputError(
            "expected a row of two or more class scores per input, but the model gives shape "
            f"{tuple(outputs.shape)} for a batch of {len(batch)}"
        )
    require_valid_labels(predict_labels(outputs))
    return outputs


def run_model(model: nn.Module, batch: Tensors) -> Tensor:
    with wrap_model_errors(batch):
        outputs = get_main_output(call_model(model, map_tensors(Tensor.clone, batch)))
    # A final `squeeze()` also drops a batch of one.
    return outputs[None] if len(batch) == 1 == outputs.ndim else outputs


class _LayerInterceptor:
    """Records and replaces the calls of one recurrent module of a borrowed model."""

    def __init__(self, model: nn.Module, name: str) -> None:
        self.layer: RecurrentLayer = get_recurrent_layer(model, name)
        self.original: SteppedCall | None = None
        """The first call of the unmutated pass. No mutant can change its arguments."""
        self._handler: CallHandler = self._record_call
        RecurrentOverride(name, lambda layer: lambda call: self._handler(call)).install(model)

    @property
    def steps(self) -> int:
        return len(self.original.call.sizes) if self.original else 0

    def activate_mutants(self, faults: CellFaults, mutants: Mutants) -> Iterator[None]:
        """Step `mutants` together, then yield once per mutant with its result installed."""
        group_call = self.original and SteppedCall(self.original.call, faults, self.original)
        for position, mutant in enumerate(mutants):
            if group_call:
                self._install_result(group_call.get_result(position), mutant)
            yield
        self._handler = self._record_call

    def _install_result(self, first: tuple[Tensor, ...], mutant: RecurrentMutant) -> None:
        pending_results = [first]
        self._handler = lambda call: (
            pending_results.pop()
            if pending_results
            else SteppedCall(call, collect_cell_faults([mutant], self.layer)).get_result()
        )

    def _record_call(self, call: RecurrentCall) -> tuple[Tensor, ...] | None:
        if self.original:
            return None
        # Clone the arguments and the result, since the model may later modify them in place.
        initial = tuple(map(Tensor.clone, call.initial))
        call = replace(call, inputs=call.inputs.clone(), initial=initial)
        self.original = SteppedCall(call, CellFaults(), use_onednn=True)
        return tuple(map(Tensor.clone, self.original.get_result()))


def _group_mutants(
    mutants: Mutants, interceptors: Mapping[str, _LayerInterceptor], rows: int
) -> list[tuple[str, list[int], CellFaults]]:
    """Group the mutants that can be stepped together: by cell, sorted by their first step."""
    cells = [(m.layer, m.get_cell_index(interceptors[m.layer].layer)) for m in mutants]
    # State and gate mutants can join a group of weight mutants with any number of units.
    widths = {cell: len(m.units) for cell, m in zip(cells, mutants, strict=True) if m.units}
    group_keys = [
        (*c, len(m.units) or widths.get(c, 0)) for c, m in zip(cells, mutants, strict=True)
    ]
    start_orders = [(m.time is not None, (m.time or 0) * (-1 if m.reverse else 1)) for m in mutants]
    order = sorted(range(len(mutants)), key=lambda n: (group_keys[n], start_orders[n]))
    groups = []
    for (name, *_), members in itertools.groupby(order, group_keys.__getitem__):
        layer, positions = interceptors[name].layer, list(members)
        device, units = models.get_device_and_dtype(layer)[0], rows * layer.hidden_size
        cache_limit = _GROUP_UNITS // units if device.type == "cpu" else _MAX_GROUP_SIZE
        memory_limit = MAX_TENSOR.count_rows(device, units * max(1, interceptors[name].steps) / 4)
        size = max(1, min(_MAX_GROUP_SIZE, cache_limit, memory_limit))
        for part in torch.tensor(positions).tensor_split(-(-len(positions) // size)):
            group = part.tolist()
            groups.append((name, group, collect_cell_faults([mutants[n] for n in group], layer)))
    return groups
