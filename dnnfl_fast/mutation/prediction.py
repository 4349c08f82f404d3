"""The predictions of many mutants, and how they differ from the original model's."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dnnfl_fast import tasks
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Trace
from dnnfl_fast.graph.units import get_model_state
from dnnfl_fast.mutation import recurrent
from dnnfl_fast.mutation.mutant import Mutant
from dnnfl_fast.mutation.scores import (
    MutantOutcomes,
    compare_labels,
    make_invalid_output_error,
    predict_labels,
    require_valid_labels,
)
from dnnfl_fast.mutation.tracing import borrow_and_trace, move_to_model, resolve_traced_task
from dnnfl_fast.oracles.single_model import validate_failure_flags
from dnnfl_fast.runtime import BatchPlanner, Edit, Evaluator, Intervention
from dnnfl_fast.runtime.evaluator import Reduce
from dnnfl_fast.trees import VALID, Tensors, TensorTree, concatenate_rows, map_tensors, move_tensors

# Mutants are evaluated together until their new weights reach this size.
_GROUP_BYTES = 1 << 27


def predict(
    model: nn.Module,
    mutants: Sequence[Mutant],
    inputs: Any,
    exact: bool = False,
    *,
    task: str | tasks.Task | None = None,
) -> Any:
    """Compute each mutant's prediction for each input.

    The predictions equal those of `mutant.apply(model)` in eval mode, within rounding.

    Args:
        model: The original model. It is not modified.
        mutants: From `sample` or `load`.
        inputs: A batch-first tensor, or a tuple or dictionary of them.
        exact: Run the model itself once per mutant, instead of its optimized graph.
        task: A task or its name. By default it is inferred from the model and its outputs.

    Returns:
        The task's predictions, (mutants, inputs, ...), on the device of `inputs`. For
        classification they are class indices, with -1 for an output that contains NaN. For
        detection they are a `TensorTree` of `boxes`, `labels` and the padding mask `valid`.
    """
    require_mutants(mutants)
    with open_predictor(model, inputs, task, exact) as (predictor, tensors):
        return move_tensors(predictor(mutants, tensors), tensors.device)


@contextlib.contextmanager
def open_predictor(
    model: nn.Module, inputs: Any, task: str | tasks.Task | None, exact: bool = False
) -> Iterator[tuple["Predictor", Tensors]]:
    """Yield a predictor whose task is fitted to `inputs`, and `inputs` as `Tensors`."""
    with borrow_and_trace(model, inputs, all_outputs=True) as (borrowed, trace, tensors):
        trace, resolved = resolve_traced_task(borrowed, trace, task)
        if resolved is None:
            raise tasks.make_missing_task_error(trace.outputs, None)
        predictor = Predictor(borrowed, trace, exact, resolved)
        run_original = predictor.evaluator.original
        batches = predictor.split_batches(tensors)
        predictor.task = resolved.fit((run_original(batch), None) for batch in batches)
        yield predictor, tensors


def require_mutants(mutants: object, min_count: int = 0) -> None:
    """Raise InputError unless `mutants` is a sequence of at least `min_count` mutants."""
    if not isinstance(mutants, Sequence) or not all(isinstance(m, Mutant) for m in mutants):
        raise InputError(f"mutants must be a list of Mutant, got {mutants!r:.80}")
    if len(mutants) < min_count:
        raise InputError("mutants is empty")


class Predictor:
    """Evaluates mutants of a borrowed and traced model. `task` is classification by default."""

    def __init__(
        self, model: nn.Module, trace: Trace, exact: bool = False, task: tasks.Task | None = None
    ) -> None:
        if task is None:
            trace.count_classes()
        self.task = task or tasks.Classification()
        self.evaluator = Evaluator(model, trace, exact)
        self._model, self._trace, self._exact = model, trace, exact
        self._state = get_model_state(model)
        # Class indices determine every outcome, so the original needs no pass of its own.
        self._compares_labels = type(self.task) is tasks.Classification

    def __call__(self, mutants: Sequence[Mutant | None], inputs: Tensors) -> Any:
        """Return the predictions, (mutants, inputs, ...), on the model's device.

        None among `mutants` stands for the unmutated model.
        """
        if self._compares_labels:
            return self._predict_labels(mutants, inputs)
        if not mutants:
            return self([None], inputs)[:0]
        if isinstance(self.task, tasks.Detection):
            return self._predict_detections(self.task, mutants, inputs)
        device_inputs = move_to_model(self._model, inputs)

        def predict_rows(outputs: Tensors, rows: Tensor) -> Any:
            return self.task.predict(outputs, device_inputs[rows])

        return self._evaluate(mutants, device_inputs, predict_rows)

    def predict_original(self, inputs: Tensors) -> Tensor:
        """Return the unmutated classifier's labels; raise InputError if an output is NaN."""
        return require_valid_labels(self._predict_labels([None], inputs)[0])

    def compare(
        self,
        mutants: Sequence[Mutant],
        inputs: Tensors,
        compute_targets: Callable[[Tensors], Tensors] | None = None,
    ) -> MutantOutcomes:
        """Test one batch of `inputs` on the original and on `mutants`.

        Args:
            mutants: One or more.
            inputs: On any device.
            compute_targets: Maps the original's outputs to the targets, if the data has labels.
        """
        if self._compares_labels:
            labels = self._predict_labels([*mutants, None], inputs)
            # Classification reads only the shape and the device of the outputs.
            expected = compute_targets(self._trace.outputs) if compute_targets else None
            assert expected is None or isinstance(expected, Tensor)
            return compare_labels(labels[:-1], require_valid_labels(labels[-1]), expected)
        task, inputs = self.task, move_to_model(self._model, inputs)
        original_outputs = self.evaluator.original(inputs)
        if task.find_invalid_rows(original_outputs).any():
            raise make_invalid_output_error()
        targets = compute_targets(original_outputs) if compute_targets else None
        if targets is None and not self._can_test_predictions:
            raise InputError(
                f"without labels, task {task.name!r} must define predict so that outputs pass "
                "find_failures against their own predictions"
            )
        predictions = task.predict(original_outputs, inputs) if self._can_test_predictions else None
        # Each column holds the failures against one of these.
        columns = [column for column in (predictions, targets) if column is not None]

        def find_failures(outputs: Tensors, rows: Tensor | slice) -> Tensor:
            is_invalid = task.find_invalid_rows(outputs)
            flags = [self._find_failures(outputs, column[rows]) | is_invalid for column in columns]
            return torch.stack(flags, 1)

        original_failed = find_failures(original_outputs, slice(None))
        failed = self._evaluate(mutants, inputs, find_failures)
        changed, passed = failed[..., 0] != original_failed[:, 0], ~original_failed[:, -1]
        if not task.predicts_class:
            return MutantOutcomes(changed, failed[..., -1] & passed, passed)
        if not isinstance(targets, Tensor):
            return MutantOutcomes(changed)
        return MutantOutcomes(changed, failed[..., -1] & passed, passed, targets)

    def split_batches(self, inputs: Tensors, size: int | None = None) -> Iterator[Tensors]:
        """Yield `inputs` on the model's device, `size` rows at a time or as many as fit a pass."""
        trace = self._trace
        size = size or BatchPlanner.for_inference(trace.inputs, trace.outputs).batch_size
        for start in range(0, len(inputs), size):
            yield move_to_model(self._model, inputs[start : start + size])

    @cached_property
    def _can_test_predictions(self) -> bool:
        """False for a custom task whose targets are not outputs, unless it overrides `predict`."""
        if type(self.task).predict is not tasks.Task.predict:
            return True
        outputs = self._trace.outputs
        try:
            return not self._find_failures(outputs, outputs).any()
        except (RuntimeError, ValueError, IndexError, TypeError, KeyError):
            return False

    def _find_failures(self, outputs: Tensors, targets: Tensors) -> Tensor:
        failed = self.task.find_failures(outputs, targets)
        return validate_failure_flags(f"task {self.task.name!r}", failed, len(outputs))

    def _predict_labels(self, mutants: Sequence[Mutant | None], inputs: Tensors) -> Tensor:
        if not mutants:
            device = self.evaluator.original.device
            return torch.empty((0, len(inputs)), dtype=torch.long, device=device)
        known: dict[Mutant | None, Tensors] = {}
        stepped = [m for m in dict.fromkeys(mutants) if isinstance(m, recurrent.RecurrentMutant)]
        if stepped and isinstance(inputs, Tensor) and not self._exact:
            labels = recurrent.predict(self._model, stepped, move_to_model(self._model, inputs))
            known.update(zip(stepped, labels, strict=True))
        get_scores = tasks.Classification().get_scores
        table: Tensor = self._evaluate(
            mutants, inputs, lambda outputs, rows: predict_labels(get_scores(outputs)), known
        )
        return table

    def _predict_detections(
        self, task: tasks.Detection, mutants: Sequence[Mutant | None], inputs: Tensors
    ) -> Tensors:
        """Run one mutant at a time, since the number of detections differs between them."""
        run_model, parts = self.evaluator.original.run_model, []
        for mutant in mutants:
            interventions = [self._create_intervention(mutant)] if mutant else []
            for batch in self.split_batches(inputs):
                tensors = task.predict(run_model(batch, interventions), batch).tensors
                parts.append(TensorTree({key: tensors[key] for key in ("boxes", "labels", VALID)}))
        joined = concatenate_rows(parts)
        return map_tensors(lambda t: t.unflatten(0, (len(mutants), len(inputs))), joined)

    def _evaluate(
        self,
        mutants: Sequence[Mutant | None],
        inputs: Tensors,
        reduce: Reduce,
        known: dict[Mutant | None, Tensors] | None = None,
    ) -> Any:
        """Return what `reduce` keeps for each mutant, running each distinct unknown one once."""
        results = dict(known or {})
        for group in self._group_mutants(m for m in dict.fromkeys(mutants) if m not in results):
            table = self.evaluator(list(group.values()), inputs, reduce)
            results.update((mutant, table[index]) for index, mutant in enumerate(group))
        return concatenate_rows([results[mutant][None] for mutant in mutants])

    def _group_mutants(
        self, mutants: Iterable[Mutant | None]
    ) -> Iterator[dict[Mutant | None, Intervention | None]]:
        """Yield the interventions of `mutants`, sorted by layer, in groups of bounded size."""
        group: dict[Mutant | None, Intervention | None] = {}
        byte_count = 0
        for mutant in sorted(mutants, key=lambda mutant: mutant.layer if mutant else ""):
            change = group[mutant] = self._create_intervention(mutant) if mutant else None
            if isinstance(change, Edit):
                byte_count += sum(rows.nbytes for rows in change.rows.values())
            if byte_count >= _GROUP_BYTES:
                yield group
                group, byte_count = {}, 0
        if group:
            yield group

    def _create_intervention(self, mutant: Mutant) -> Intervention:
        if self._exact and isinstance(mutant, recurrent.RecurrentMutant):
            raise InputError("exact does not apply to recurrent mutants, which are stepped")
        return mutant.create_intervention(self._state)
