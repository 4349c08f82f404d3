"""Detection of outputs that are random, or that depend on the other inputs of their batch."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dnnfl_fast import tasks
from dnnfl_fast.diagnosis.cases import Cases
from dnnfl_fast.diagnosis.competition import Candidate, Competition
from dnnfl_fast.diagnosis.findings import Finding, create_suspect, rank_suspects
from dnnfl_fast.graph import Node, Trace
from dnnfl_fast.graph.interception import ForwardInterceptor
from dnnfl_fast.graph.recorder import sample_activations
from dnnfl_fast.harness import Harness
from dnnfl_fast.models import get_device_and_dtype
from dnnfl_fast.runtime import Intervention, NodeReplacement, OperationRef
from dnnfl_fast.runtime.interventions import State
from dnnfl_fast.runtime.tolerance import get_rounding_tolerance, is_close
from dnnfl_fast.trees import Tensors

EVALUATION_MODE = "passing training=False"
"""The action of the trial, which only a change to the model's code can apply."""


class _EvaluationCall(NodeReplacement):
    def compute(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs | {"training": False})


@dataclass(frozen=True)
class _EvaluationMode(Intervention):
    """Runs `targets` with `training=False`."""

    targets: Sequence[OperationRef]

    def replace_nodes(self, trace: Trace, state: State) -> list[Node] | None:
        return None

    def install(self, model: nn.Module) -> Callable[[], None]:
        stack = contextlib.ExitStack()
        for target in self.targets:
            stack.enter_context(_EvaluationCall(target).apply_temporarily(model))
        return stack.close


def detect_batch_dependence(harness: Harness, cases: Cases) -> Finding | None:
    """Run one input again in the same batch and in another, and try evaluation mode as the remedy.

    A fused graph has passed the same test. Dynamic quantization depends on the batch by design.
    """
    if harness.notes.get("runner") == "fused" or len(cases) < 5:
        return None
    first, second, other = (
        _record_first_row(harness, cases.inputs[torch.tensor(rows)])
        for rows in ([0, 1, 2], [0, 1, 2], [0, 3, 4])
    )
    device, dtype = get_device_and_dtype(harness.model)
    tolerance = get_rounding_tolerance(dtype, device)

    def find_first_difference(values: dict[str, Tensor]) -> str | None:
        shared = (
            name for name in first if name in values and first[name].shape == values[name].shape
        )
        return next((n for n in shared if not is_close(values[n], first[n], tolerance)), None)

    if site := find_first_difference(second):
        cause = f"The same inputs give other values in each run, first at {site}"
    elif tasks.get_lowest_precision(harness.model) != torch.int8 and (
        site := find_first_difference(other)
    ):
        cause = f"An input's values depend on the rest of its batch, first at {site}"
    else:
        return None
    suspect = create_suspect(site.partition("#")[0], (), 1.0, f"{cause}.", confirmed=False)
    targets = _list_training_calls(harness.trace)
    if targets:
        names = ", ".join(f"{each.op} in {each.scope or 'forward'}" for each in targets[:3])
        cause += f". Even after eval(), {names} runs with training=True"
    if targets and cases.oracle:
        candidate = Candidate(
            "mode", EVALUATION_MODE, edit=_EvaluationMode(targets), has_evidence=True
        )
        (result,) = Competition(harness, cases).run([candidate])
        if result.is_confirmed:
            summary = f"{cause}; {result.trial}."
            suspect = replace(suspect, evidence=summary, confirmed=True, trial=result.trial)
            return Finding("localized", summary, rank_suspects([suspect]), winner=result)
    return Finding("anomalous", f"{cause}.", rank_suspects([replace(suspect, score=0.5)]))


def _record_first_row(harness: Harness, inputs: Tensors) -> dict[str, Tensor]:
    """Return a sample of each site's values for the first of `inputs`, in execution order."""
    values: dict[str, Tensor] = {}

    def record_site(name: str, output: Tensor, module: nn.Module | None) -> None:
        if (
            name in harness.trace.sites
            and output.is_floating_point()
            and output.shape[:1] == (len(inputs),)
        ):
            values[name] = sample_activations(output[:1]).nan_to_num(0, 0, 0)

    ForwardInterceptor(harness.model, record_site).run(inputs)
    return values


def _list_training_calls(trace: Trace) -> list[OperationRef]:
    """List the dropouts, and the batch norms with running statistics, that run as in training."""
    nodes = (
        node
        for node in trace.graph.nodes
        if node.kwargs.get("training") is True
        and ("dropout" in node.op or node.kwargs.get("running_mean") is not None)
    )
    return list(dict.fromkeys(OperationRef(node.scope, node.op) for node in nodes))
