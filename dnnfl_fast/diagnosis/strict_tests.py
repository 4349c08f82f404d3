"""Stricter tests for a diagnosis, where a default threshold passes a badly damaged model."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from dnnfl_fast import tasks
from dnnfl_fast.diagnosis.cases import Cases, is_classifier
from dnnfl_fast.harness import Harness
from dnnfl_fast.oracles import Labels, Reference
from dnnfl_fast.tasks import LanguageModel, Task

STRICT_TEST_NOTE = "stricter test"
# The fraction of top classes that quantization may change in a model that passes.
_MAX_DISAGREEMENT = 0.05


def apply_strict_tests(harness: Harness, cases: Cases) -> Cases:
    """Return `cases` with a stricter oracle that some of them fail, and note its criterion.

    A threshold that the user set is kept, and so is an oracle that replaced the harness's.
    """
    oracle, options = cases.oracle, harness.options
    if oracle is None or oracle not in harness.oracles or not len(cases):
        return cases
    if isinstance(options.get("task"), Task):
        return cases
    if isinstance(oracle, Labels) and isinstance(oracle.task, LanguageModel):
        return _require_median_accuracy(harness, cases, oracle.task)
    has_default_tolerance = options.get("tolerance") is None and not oracle.requires_task
    if isinstance(oracle, Reference) and has_default_tolerance and is_classifier(harness):
        return _require_same_class(harness, cases, oracle)
    return cases


def _require_median_accuracy(harness: Harness, cases: Cases, task: LanguageModel) -> Cases:
    """No fixed token accuracy separates healthy from damaged: it depends on model and text."""
    targets = cases.targets
    assert isinstance(targets, Tensor)
    parts = [task.compute_accuracy(cases.outputs[r], targets[r]) for r in cases.list_chunks()]
    accuracies = torch.cat(parts)
    median = float(accuracies.nanmedian())
    if not (median >= task.min_accuracy and (accuracies < 1).any()):
        return cases
    oracle = Labels()
    oracle.task = replace(task, min_accuracy=min(median + 1e-6, 1.0))
    harness.notes[STRICT_TEST_NOTE] = (
        f"the mean token accuracy is {float(accuracies.nanmean()):.1%}, and in trials a sequence "
        + (f"fails at or below the median, {median:.1%}" if median < 1 else "fails below 100%")
    )
    return replace(cases, oracle=oracle)


def _require_same_class(harness: Harness, cases: Cases, reference: Reference) -> Cases:
    """The tolerance for quantized models is wide enough to hide many changed classes."""
    precisions = map(tasks.get_lowest_precision, (harness.model, reference.model))
    if torch.int8 not in precisions or cases.find_failures().any():
        return cases
    oracle = copy.copy(reference)
    oracle.task, oracle.requires_task, oracle.tolerance = harness.task, True, None
    strict_cases = replace(cases, oracle=oracle)
    if (disagreement := float(strict_cases.find_failures().float().mean())) <= _MAX_DISAGREEMENT:
        return cases
    harness.notes[STRICT_TEST_NOTE] = (
        f"the top class differs from the reference's on {disagreement:.1%} of the sample, and in "
        "trials those inputs fail"
    )
    return strict_cases
