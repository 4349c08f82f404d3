"""The sentences that describe a slice."""

from collections import Counter

from dnnfl_fast.diagnosis.findings import format_location
from dnnfl_fast.diagnosis.slices.result import MAJORITY, GateTrial, Slice
from dnnfl_fast.harness import Harness

_MIN_GROUP_ENRICHMENT = 2.0


def describe_slice(harness: Harness, failure_slice: Slice) -> str:
    """Say which inputs fail how, and what gating showed."""
    count, oracle, kind = len(failure_slice.indices), failure_slice.oracle, failure_slice.kind
    condition = "" if oracle == "labels" else f" under {oracle}"
    subject = f"{count:,} {'failures' if kind == 'cluster' else 'inputs'}{condition}"
    group, confusion = _describe_group(harness, failure_slice), _describe_confusion(failure_slice)
    if kind == "confusion":
        return f"{subject}{group} are {confusion}: an ordinary confusion, which blames no neuron."
    if kind == "relation":
        opening = f"{subject}{group} change their class, and share no distinct activation pattern."
    else:
        opening = f"{subject}{group} share an activation pattern, and are {confusion}."
    is_shift = failure_slice.response and not failure_slice.response.is_trigger
    if is_shift:
        opening += " They may only be unlike the training data: the scores show no learned trigger."
    if not (trial := failure_slice.trial):
        return opening if is_shift else f"{opening} No gates were tried on them."
    first, other_count = failure_slice.suspects[0], len(failure_slice.suspects) - 1
    locations = format_location(first.layer, first.index)
    locations += f" and {other_count} more" if other_count else ""
    conclusion = "" if failure_slice.confirmed else ", which does not confirm them as the cause"
    return f"{opening} Gating {locations} {_describe_trial(trial)}{conclusion}."


def _describe_trial(trial: GateTrial) -> str:
    return (
        f"fixed {trial.fixed:,} of {trial.members:,} held-out members (a class bias: "
        f"{trial.control_fixed:,}), and fixed {trial.others_fixed:,} and broke "
        f"{trial.others_broken:,} of {trial.others:,} other inputs"
    )


def _describe_confusion(failure_slice: Slice) -> str:
    expected, predicted = Counter[str](), Counter[str]()
    for confusion in failure_slice.confusions:
        expected[confusion.expected] += confusion.failures
        predicted[confusion.predicted] += confusion.failures
    return f"{_describe_classes(expected, 'of')}, predicted {_describe_classes(predicted, 'as')}"


def _describe_classes(counts: Counter[str], preposition: str) -> str:
    name, count = counts.most_common(1)[0]
    if count < MAJORITY * counts.total():
        return f"{preposition} {len(counts)} classes"
    name = f"class {name}" if name.isdecimal() else name
    return f"{'mostly ' if len(counts) > 1 else ''}{preposition} {name}"


def _describe_group(harness: Harness, failure_slice: Slice) -> str:
    """Name the value in the label table that most members have, and few other inputs."""
    options = []
    for column, cells in harness.source.get_groups().items():
        value, count = Counter(cells[i] for i in failure_slice.indices).most_common(1)[0]
        share, overall_share = count / len(failure_slice.indices), cells.count(value) / len(cells)
        if value and share >= max(MAJORITY, _MIN_GROUP_ENRICHMENT * overall_share):
            options.append((share / overall_share, f" ({share:.0%} with {column} {value})"))
    return max(options)[1] if options else ""
