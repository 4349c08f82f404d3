"""The bounded sample of the data that a diagnosis works on, and the cost of running it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from dnnfl_fast.data import Shard, are_all_finite, convert_to_source
from dnnfl_fast.graph import Trace
from dnnfl_fast.harness import Harness
from dnnfl_fast.oracles import Labels, NullOracle, Oracle, Reference
from dnnfl_fast.tasks import Classification
from dnnfl_fast.trees import Tensors, concatenate_rows, count_row_elements, get_tensors

_RESNET50_MACS = 4e9
_MULTIPLYING_KINDS = ("convolution", "transposed-convolution", "dense")
_MAX_CHUNK_ELEMENTS = 1 << 24


@dataclass(frozen=True, eq=False)
class Cases:
    """Inputs in random order, as the model takes them, with their outputs and targets."""

    inputs: Tensors
    outputs: Tensors
    targets: Tensors | None = None
    """From `oracle.compute_targets`."""
    oracle: Oracle | None = None
    """Judges `outputs`, and changed outputs in trials. None if no oracle supports trials."""

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice | Tensor) -> "Cases":
        return Cases(self.inputs[rows], self.outputs[rows], self.get_targets(rows), self.oracle)

    def get_targets(self, rows: slice | Tensor) -> Tensors | None:
        """Return `targets[rows]`, or None if there are no targets."""
        return None if self.targets is None else self.targets[rows]

    @cached_property
    def classes(self) -> Tensor | None:
        """The expected class of each input, if the oracle tests only the top class."""
        oracle = self.oracle
        is_numerical = isinstance(oracle, Reference) and oracle.tolerance is not None
        if oracle is None or is_numerical or type(oracle.task) is not Classification:
            return None
        return oracle.get_expected_classes(self.targets)

    def require_classes(self) -> tuple[Tensor, Tensor]:
        """Return the class scores and `classes`, which must not be None."""
        assert self.classes is not None
        return Classification().get_scores(self.outputs), self.classes

    def split_halves(self) -> tuple["Cases", "Cases"]:
        """Return one half to nominate suspects, and a held-out half to confirm them."""
        return self[: (len(self) + 1) // 2], self[(len(self) + 1) // 2 :]

    def list_chunks(self) -> list[slice]:
        """Split the rows so that the temporary tensors of a loss stay small."""
        size = max(1, _MAX_CHUNK_ELEMENTS // max(1, count_row_elements(self.outputs)))
        return [slice(start, start + size) for start in range(0, len(self), size)]

    def find_failures(self, outputs: Tensors | None = None) -> Tensor:
        """Return one bool per input: whether `outputs`, by default the model's, fail its test."""
        assert self.oracle
        return self._map_chunks(self.oracle.find_failures, outputs).bool()

    def compute_losses(self, outputs: Tensors | None = None) -> Tensor:
        """Return the oracle's loss for each row of `outputs`, by default the model's."""
        assert self.oracle
        return self._map_chunks(self.oracle.compute_loss, outputs)

    def _map_chunks(
        self,
        function: Callable[[Tensors, Tensors, Tensors | None], Tensor],
        outputs: Tensors | None,
    ) -> Tensor:
        outputs = self.outputs if outputs is None else outputs
        parts = [
            function(self.inputs[rows], outputs[rows], self.get_targets(rows))
            for rows in self.list_chunks()
        ]
        return torch.cat(parts) if parts else torch.zeros(0, device=outputs.device)


def is_classifier(harness: Harness) -> bool:
    """Whether the task, given or inferred, is single-label classification."""
    return type(harness.task) is Classification


def get_task_name(harness: Harness) -> str | None:
    """Return the name of the task, if an oracle uses it."""
    is_used = any(oracle.requires_task for oracle in harness.oracles)
    return harness.task.name if harness.task and is_used else None


def convert_to_class_tests(harness: Harness, cases: Cases) -> Cases:
    """Replace a classifier's numerical comparison with a test against the reference's top class."""
    if not isinstance(cases.oracle, Reference) or cases.targets is None:
        return cases
    if not is_classifier(harness) or cases.classes is not None:
        return cases
    return replace(cases, targets=Classification().predict(cases.targets), oracle=Labels())


def drop_nonfinite_inputs(cases: Cases) -> Cases:
    """Remove the inputs that hold NaN or infinity, whose failures are not the model's fault."""
    if are_all_finite(cases.inputs):
        return cases
    finite = [t.reshape(len(t), -1).isfinite().all(1) for t in get_tensors(cases.inputs)]
    return cases[torch.stack(finite).all(0)]


def interleave_outcomes(cases: Cases) -> Tensor:
    """Return row indices that alternate failing and passing inputs, so that a prefix has both."""
    failed = cases.find_failures()
    return torch.where(failed, 2 * failed.cumsum(0), 2 * (~failed).cumsum(0) + 1).argsort()


def compute_outcome_weights(failed: Tensor, count: int) -> Tensor:
    """Return importance weights that give `failed[:count]` the failure rate of `failed`."""
    rate, prefix_rate = failed.float().mean(), failed[:count].float().mean()
    return torch.where(failed[:count], rate / prefix_rate, (1 - rate) / (1 - prefix_rate))


def count_macs(trace: Trace) -> float:
    """Estimate the multiply-accumulate operations in one input's forward pass."""
    weighted = (node for node in trace.graph.nodes if node.spec.kind in _MULTIPLYING_KINDS)
    return 1 + sum(
        math.prod(node.shape or (1,)) * (weight.numel() // weight.shape[node.spec.unit_axis])
        for node in weighted
        if isinstance(weight := node.kwargs.get("weight"), Tensor)
    )


def get_sample_multiplier(trace: Trace) -> int:
    """Return the factor, 1 to 4, for an input count that was chosen for ResNet50's cost."""
    return max(1, min(4, int(_RESNET50_MACS / count_macs(trace))))


def run_batched[T: Tensors](harness: Harness, run: Callable[[Tensors], T], inputs: Tensors) -> T:
    """Call `run` on batches of `inputs`, with smaller batches if memory runs out."""
    parts = harness.run_with_oom_retry(len(inputs), lambda *rows: run(inputs[slice(*rows)]))
    return concatenate_rows(list(parts))


def create_sample_harness(harness: Harness, inputs: Tensors, batch_size: int) -> Harness:
    """Return a single-process harness over `inputs`, whose oracle passes every test."""
    return replace(
        harness,
        settings=replace(harness.settings, batch_size=batch_size),
        source=convert_to_source(inputs),
        oracles=[NullOracle()],
        shard=Shard(),
        checkpoint=None,
        failure_sampler=None,
        input_log=None,
        options={},
    )
