"""Select the harmful faults of a subject, and build its healthy variants."""

import copy
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from benchmarks.diagnosis.held_out_shifts import HELD_OUT_SHIFTS
from benchmarks.diagnosis.subjects import Subject
from benchmarks.diagnosis.trained import load_cached
from dnnfl_fast import Localization, mutation
from dnnfl_fast.evaluation import CAUSES, Case, causes
from dnnfl_fast.evaluation.controls import SHIFTS

MIN_CHANGE = 0.03
"""A fault is harmful if it changes this fraction of the predictions."""
_ATTEMPTS_PER_CASE = 16
MUTATION_OPERATORS = ("GF", "WS", "NEB", "NAI", "NS", "SCALE")
_PARTIAL_SHIFTS: dict[str, Callable[[Tensor], Tensor]] = {
    "partly dark": lambda inputs: inputs.lerp(inputs.min(), 0.7),
    "partly bright": lambda inputs: (inputs + 0.4 * (inputs.max() - inputs.min())).clamp(
        max=inputs.max()
    ),
}
"""These apply to a tenth of the inputs."""
VARIANTS = ("as given", *SHIFTS, "pruned", *_PARTIAL_SHIFTS)
CaseBuilder = Callable[[str, Subject, int], Case]
"""Creates a case from a subject's name, the subject and the seed."""
Expectation = Callable[[Localization, Case | None], bool]
"""Whether a result is the expected one for a case, or for the healthy subject."""


@dataclass(frozen=True)
class Plan:
    """What to run on one subject."""

    subject: str
    faults: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The maximum number of cases for each mutation operator or key of `CAUSES`."""
    healthy: tuple[str, ...] = ("as given",)
    """Names in `VARIANTS` or `HELD_OUT_SHIFTS`."""
    builders: Mapping[str, CaseBuilder] = dataclasses.field(default_factory=dict)
    """The source of the single candidate for each key of `faults` that is not drawn at random."""
    group: str = ""
    """The row of the summary in which the runs count."""
    is_expected: Expectation | None = None
    screens_by_margin: bool = False
    """Select with `_is_harmful_by_margin`, which is cheaper but measures no drop in accuracy."""
    layer_pattern: str = ""
    """Channel faults are drawn in the layers whose names start with a match."""


def is_channel_fault(kind: str) -> bool:
    return kind in MUTATION_OPERATORS or (kind in CAUSES and CAUSES[kind].scope == "channel")


def build_healthy_variant(subject: Subject, variant: str) -> Subject:
    if variant == "pruned":
        model = copy.deepcopy(subject.model)
        weights = [(m, "weight") for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
        for module, name in weights:
            prune.remove(prune.l1_unstructured(module, name, 0.4), name)
        return dataclasses.replace(subject, model=model)
    if variant == "as given":
        return subject
    if variant in HELD_OUT_SHIFTS:
        return HELD_OUT_SHIFTS[variant](subject)
    if shift := _PARTIAL_SHIFTS.get(variant):
        inputs, count = subject.inputs.clone(), len(subject.inputs) // 10
        rows = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(1))[:count]
        inputs[rows] = shift(inputs)[rows]
        return dataclasses.replace(subject, inputs=inputs)
    return dataclasses.replace(subject, inputs=SHIFTS[variant](subject.inputs))


@torch.no_grad()
def _compute_logits(model: nn.Module, inputs: Tensor) -> Tensor:
    dtype = next(model.parameters()).dtype if inputs.is_floating_point() else inputs.dtype
    outputs = (model(batch.to(dtype)) for batch in inputs.split(32))
    return torch.cat([getattr(output, "logits", output) for output in outputs])


def _predict_classes(model: nn.Module, inputs: Tensor) -> Tensor:
    return _compute_logits(model, inputs).argmax(1)


def _is_harmful_by_margin(faulty: nn.Module, inputs: Tensor, original_logits: Tensor) -> bool:
    """Whether `MIN_CHANGE` of all predictions change within the quarter of the least margin.

    An accepted fault is harmful by the definition. A fault is rejected early if the first eighth of
    the inputs gives less than half of that count.
    """
    top = original_logits.topk(2)
    order = (top.values[:, 0] - top.values[:, 1]).argsort()
    change_count, min_count = 0, MIN_CHANGE * len(inputs)
    for rows in order.chunk(8)[:2]:
        change_count += int((_predict_classes(faulty, inputs[rows]) != top.indices[rows, 0]).sum())
        if not min_count / 2 <= change_count < min_count:
            break
    return change_count >= min_count


def select_cases(plan: Plan, subject: Subject, seed: int) -> Iterator[tuple[Case, float | None]]:
    """Yield the harmful cases of `plan`, each with its drop in accuracy, from a cached selection.

    Channel faults are drawn in hidden layers unless their cause requires the last one: a class's
    own unit is nearly always harmful and easy to find, and would dominate the figures.
    """
    if not plan.faults:
        return
    model, inputs, prefix = subject.model, subject.inputs, f"{plan.subject}-{seed}"
    layers = causes.list_layers(model, inputs)
    hidden_names = [layer.name for layer in layers[:-1] if re.match(plan.layer_pattern, layer.name)]

    def draw_candidates(kind: str, count: int) -> list[Case]:
        if builder := plan.builders.get(kind):
            return [dataclasses.replace(builder(plan.subject, subject, seed), operator=kind)]
        if kind in MUTATION_OPERATORS:
            kind_seed = seed + 1000 * MUTATION_OPERATORS.index(kind)
            mutants = mutation.sample(model, inputs, count, kind_seed, kind, layers=hidden_names)
            return list(map(Case.from_mutant, dict.fromkeys(mutants)))
        rounds = range(count if is_channel_fault(kind) else 1)
        drawn = (causes.draw_cases(kind, model, layers, inputs, seed + 1000 * i) for i in rounds)
        cases = itertools.chain.from_iterable(drawn)
        if is_channel_fault(kind) and CAUSES[kind].requirement != "last":
            cases = (case for case in cases if case.locations[0][0] in hidden_names)
        cases = itertools.islice(cases, count)
        return list({case.name: case for case in cases}.values())

    def find_harmful(candidates: list[Case], count: int) -> dict[int, float]:
        original = load_cached(f"{prefix}-predictions", lambda: _predict_classes(model, inputs))
        drops, screened_count = {}, len(inputs) // 8
        for index, case in enumerate(candidates):
            faulty, case_inputs = case.build(model), (case.preprocess or torch.clone)(inputs)
            try:
                first = _predict_classes(faulty, case_inputs[::8])
            except RuntimeError:  # Another stride can cause a shape mismatch downstream.
                continue
            # Most candidates are harmless, which an eighth of the inputs shows.
            if (first != original[::8]).sum() < MIN_CHANGE * screened_count:
                continue
            predicted = _predict_classes(faulty, case_inputs)
            if (predicted != original).float().mean() >= MIN_CHANGE:
                hits = [
                    (classes == subject.labels).float().mean() for classes in (original, predicted)
                ]
                drops[index] = float(hits[0] - hits[1])
            if len(drops) == count:
                break
        return drops

    def find_harmful_by_margin(candidates: list[Case], count: int) -> dict[int, None]:
        logits = load_cached(f"{prefix}-logits", lambda: _compute_logits(model, inputs))
        indices = (
            index
            for index, case in enumerate(candidates)
            if _is_harmful_by_margin(
                case.build(model), (case.preprocess or torch.clone)(inputs), logits
            )
        )
        return dict.fromkeys(itertools.islice(indices, count))

    find = find_harmful_by_margin if plan.screens_by_margin else find_harmful
    for kind, count in plan.faults.items():
        candidates = draw_candidates(kind, _ATTEMPTS_PER_CASE * count)
        drops = load_cached(f"{prefix}-{kind}-{count}", functools.partial(find, candidates, count))
        yield from ((candidates[index], drop) for index, drop in drops.items())
