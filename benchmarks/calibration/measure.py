"""The detectors' evidence on the faulty and healthy models that calibrate the diagnosis.

All of them belong to the benchmark's development split.
"""

import itertools
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmarks.diagnosis import development
from benchmarks.diagnosis.cases import (
    MUTATION_OPERATORS,
    VARIANTS,
    Plan,
    build_healthy_variant,
    select_cases,
)
from benchmarks.diagnosis.causes import FURTHER_CAUSES
from benchmarks.diagnosis.subjects import Subject, load_subject
from benchmarks.diagnosis.trained import ARCHITECTURES, CACHE_DIRECTORY
from dnnfl_fast import mutation
from dnnfl_fast.diagnosis.cases import Cases, count_macs, run_batched
from dnnfl_fast.diagnosis.evidence import Evidence, collect_evidence
from dnnfl_fast.diagnosis.findings import UnitId
from dnnfl_fast.diagnosis.units import list_examined_groups
from dnnfl_fast.evaluation import CAUSES, Case, causes
from dnnfl_fast.harness import open_harness

# These are found before the detectors run, or have no single location.
_OTHER_KINDS = (
    "nan-statistics float16-overflow dropout-left-on bgr label-order labels-off-by-one stride "
    "padding"
).split()
_CAUSES = {
    name: 1 + (cause.scope == "layer" and cause.requirement == "any")
    for name, cause in CAUSES.items()
    if name not in FURTHER_CAUSES
}
_ALL_KINDS = dict.fromkeys(MUTATION_OPERATORS, 4) | _CAUSES
_LAYER_KINDS = dict.fromkeys(("initial-weights", "weight-noise", "channel-order"), 4)
_LAYER_KINDS |= {"weight-scale": 2, "transposed-kernels": 1}
_NORM_KINDS = dict.fromkeys(
    "stale-statistics delayed-statistics initial-weights flipped-kernels lost-shift weight-noise "
    "channel-order stuck-channel negated-scale copied-channel truncated-filter".split(),
    1,
)
_MUTANTS = dict.fromkeys(MUTATION_OPERATORS, 1)
_MANY_MUTANTS = dict.fromkeys(MUTATION_OPERATORS, 3) | {"NAI": 6, "NS": 6}
_FEW_VARIANTS = ("as given", "noise", "partly dark")
SMALL_PLANS = [
    Plan("mnist-plain", _ALL_KINDS, VARIANTS),
    Plan("mnist-bn", _ALL_KINDS, VARIANTS),
    Plan("cifar-plain", _ALL_KINDS, VARIANTS),
    Plan("cifar-bn", _ALL_KINDS, VARIANTS),
    Plan("mnist-vit", _LAYER_KINDS, VARIANTS),
    Plan("mnist-dropout", {}, VARIANTS),
    Plan("cifar-dropout", {}, VARIANTS),
]
LARGE_PLANS = [
    Plan("resnet20", _MANY_MUTANTS | _NORM_KINDS, VARIANTS),
    Plan("resnet18.a1_in1k@128", _MANY_MUTANTS | _NORM_KINDS, (*_FEW_VARIANTS, "low contrast")),
    Plan("deit_tiny_patch16_224.fb_in1k@128", dict.fromkeys(_LAYER_KINDS, 3), _FEW_VARIANTS),
    Plan("distilbert", dict.fromkeys(_LAYER_KINDS, 2)),
    Plan("mobilenetv3_small_100.lamb_in1k@160", _MUTANTS, _FEW_VARIANTS),
    Plan("resnet50.tv_in1k@96", _MUTANTS | {"NAI": 2, "NS": 2}),
    Plan("vgg16.tv_in1k@64", _MUTANTS | {"NAI": 2, "NS": 2}),
    Plan("efficientnet_b0.ra_in1k@160"),
    Plan("mobilenetv2_100.ra_in1k@160"),
    Plan("densenet121.ra_in1k@96"),
    Plan("convnext_atto.d2_in1k@160"),
]
"""Their faults are not screened for harm, which would cost more than measuring them."""
SEEDED_PLANS = [
    *((plan, 0) for plan in SMALL_PLANS + LARGE_PLANS),
    *(
        (plan, development.SEED)
        for plan in development.PLANS
        if plan.subject in (*ARCHITECTURES, "resnet18.a1_in1k@128")
    ),
]
# The detectors read no more inputs of a model with at least this many MACs per input.
_LARGE_MACS, _LARGE_INPUT_COUNT = 2e8, 96


@dataclass(frozen=True, eq=False)
class Sample:
    subject: str
    kind: str
    """`healthy`, a mutation operator or a key of `CAUSES`."""
    name: str
    locations: list[UnitId]
    evidence: Evidence


def measure_subject(subject: Subject, case: Case | None) -> Evidence:
    model = case.build(subject.model) if case else subject.model
    with open_harness(model, (subject.inputs, subject.labels), {}, all_outputs=True) as harness:
        count = _LARGE_INPUT_COUNT if count_macs(harness.trace) > _LARGE_MACS else None
        inputs, labels = subject.inputs[:count], subject.labels[:count]
        # The detectors read the outputs of the selection half only.
        outputs = run_batched(
            harness, harness.create_executor([]), inputs[: (len(inputs) + 1) // 2]
        )
        cases = Cases(inputs, outputs, labels, harness.oracles[0])
        return collect_evidence(harness, list_examined_groups(harness), cases)


def draw_unscreened_cases(plan: Plan, subject: Subject) -> Iterator[Case]:
    """Draw channel faults in the first half of the layers, where most of the harmful ones are."""
    model, inputs = subject.model, subject.inputs[:8]
    layers = causes.list_layers(model, inputs)
    names = [layer.name for layer in layers[: len(layers) // 2]]
    for seed, (kind, count) in enumerate(plan.faults.items()):
        if kind in MUTATION_OPERATORS:
            mutants = mutation.sample(model, inputs, count, seed, kind, layers=names)
            yield from map(Case.from_mutant, mutants)
        else:
            yield from itertools.islice(causes.draw_cases(kind, model, layers, inputs, 0), count)


def load_samples(plan: Plan, seed: int) -> list[Sample]:
    """Measure the cases of `plan`, or read them from the benchmark's cache."""

    def measure_plan() -> list[Sample]:
        subject, samples = load_subject(plan.subject, seed), []
        for variant in plan.healthy:
            evidence = measure_subject(build_healthy_variant(subject, variant), None)
            samples.append(Sample(plan.subject, "healthy", variant, [], evidence))
        faults = {
            kind: count
            for kind, count in plan.faults.items()
            if kind in MUTATION_OPERATORS or not (kind in _OTHER_KINDS or CAUSES[kind].preprocess)
        }
        harmful = (case for case, _ in select_cases(replace(plan, faults=faults), subject, seed))
        for case in draw_unscreened_cases(plan, subject) if plan in LARGE_PLANS else harmful:
            evidence = measure_subject(subject, case)
            samples.append(Sample(plan.subject, case.operator, case.name, case.locations, evidence))
        return samples

    path = CACHE_DIRECTORY / f"{plan.subject}-{seed}-evidence.pickle"
    if not path.exists():
        path.write_bytes(pickle.dumps(measure_plan()))
    return pickle.loads(path.read_bytes())
