"""Ordering inputs for labelling, so that the model's errors are found early."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from torch import Tensor, nn

from dnnfl_fast import mutation
from dnnfl_fast.adequacy import orders, rankers
from dnnfl_fast.adequacy.activations import count_classes
from dnnfl_fast.adequacy.profile import Profile
from dnnfl_fast.adequacy.session import AdequacySession, open_session
from dnnfl_fast.data import Batch, ImageFolder, Skipped, Source, require_fixed_order
from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.fingerprint import fingerprint
from dnnfl_fast.harness import INDICES, Harness, Options, RecordTable, map_batches
from dnnfl_fast.oracles import Labels
from dnnfl_fast.reported import Reported
from dnnfl_fast.tasks import Classification
from dnnfl_fast.trees import get_tensors

PICTURE_COUNT = 12


@dataclass(frozen=True, eq=False)
class Ranking:
    """The result of one method."""

    order: Tensor
    """Indices into the result's `names`, highest priority first."""
    scores: Tensor
    """In data order. For CAM, the number of items that the input adds to its predecessors'."""
    apfd: float | None
    """None without labels, or without errors."""


@dataclass(frozen=True, eq=False)
class Prioritization(Reported):
    """The result of `prioritize`. Index it by method for a `Ranking`.

    `names`, `positions`, `predictions` and `labels` have a row per readable input, in data order.
    """

    reporter = "prioritization"

    rankings: dict[str, Ranking]
    """By method. The first determines `order`."""
    names: list[str]
    """Each file's path within the directory, or else each input's index."""
    positions: Tensor
    predictions: Tensor | None
    labels: Tensor | None
    class_names: dict[int, str]
    pictures: list[Tensor]
    """The first inputs of the order, if they are images: uint8, (channels, height, width)."""
    profile: Profile | None
    """Set if this run computed it from training data."""
    skipped: list[Skipped]
    notes: dict[str, str]

    @property
    def method(self) -> str:
        return next(iter(self.rankings))

    @property
    def order(self) -> Tensor:
        """The inputs' indices in the data, highest priority first."""
        return self.positions[self.rankings[self.method].order]

    @property
    def files(self) -> list[str]:
        """The inputs' names, highest priority first."""
        return [self.names[row] for row in self.rankings[self.method].order.tolist()]

    @property
    def apfd(self) -> float | None:
        return self.rankings[self.method].apfd

    @property
    def failed(self) -> Tensor | None:
        return _find_errors(self.predictions, self.labels)

    def __getitem__(self, method: str) -> Ranking:
        if (name := rankers.parse_method(method).name) not in self.rankings:
            raise InputError(f"{name} is not among the methods {', '.join(self.rankings)}")
        return self.rankings[name]


def prioritize(
    model: nn.Module,
    data: Any,
    *,
    method: str | Sequence[str] = "deepgini",
    train: Any = None,
    unit: str | None = None,
    mutants: Sequence[mutation.Mutant] | None = None,
    count: int | None = None,
    seed: int | None = None,
    **options: Unpack[Options],
) -> Prioritization:
    """Order the inputs by how likely the model is to get them wrong.

    An argument that no method would use is refused.

    Args:
        model: The model under test.
        data: The inputs, in any form that `collect` takes. Labels are used only to score the order.
        method: One or more of deepgini, lsa, dsa, lcr (label change rate), random, and ctm- or
            cam- followed by a coverage criterion. They share one forward pass.
        train: The training data, or a `Profile` of it, for the methods that need one.
        unit: "channel" or "element", for the neuron criteria.
        mutants: The mutants for lcr.
        count: The number of mutants to sample for lcr, if `mutants` is None. By default 100.
        seed: For random, and for sampling mutants. By default 0.
        **options: How to read the data and run the model, including `checkpoint`, `resume` and
            `distributed`.

    Returns:
        Each method's order and scores, and with labels its APFD.
    """
    require_fixed_order(data, "prioritization")
    parsed = map(rankers.parse_method, method if isinstance(method, list | tuple) else [method])
    if not (methods := {each.name: each for each in parsed}):
        raise InputError("method is empty")
    criteria = [each.criterion for each in methods.values() if each.criterion]
    samples_mutants = "lcr" in methods and mutants is None
    for name, value, is_used, consumers in (
        ("mutants", mutants, "lcr" in methods, "lcr"),
        ("count", count, samples_mutants, "lcr without mutants"),
        ("seed", seed, samples_mutants or "random" in methods, "random, and lcr without mutants"),
        (
            "layers",
            options.get("layers"),
            samples_mutants or criteria,
            "lsa, dsa, ctm, cam and lcr",
        ),
    ):
        if value is not None and not is_used:
            raise InputError(f"{name} would have no effect: it is for {consumers}")
    require_count("seed", seed or 0, least=0)
    mutant_count = rankers.DEFAULT_MUTANT_COUNT if count is None else count
    ranker_options = rankers.RankerOptions(int(seed or 0), mutant_count, mutants)
    with open_session(model, data, criteria, train, unit, options) as session:
        harness, source = session.harness, session.harness.source
        has_labels = _enable_labels(harness, isinstance(data, ImageFolder) and bool(data.classes))
        bound = {name: each.bind(session, ranker_options) for name, each in methods.items()}
        records = _measure_inputs(session, bound, has_labels)
        positions = records[INDICES].cpu()
        predictions, labels = (
            records[name].cpu().flatten().long() if name in records else None
            for name in ("predictions", "labels")
        )
        errors, rankings = _find_errors(predictions, labels), {}
        for name, ranker in bound.items():
            order, scores = (tensor.cpu() for tensor in ranker.rank(records.pop(name)))
            if note := "; ".join(filter(None, (ranker.note, _describe_ties(scores)))):
                harness.notes[name] = note
            apfd = None if errors is None else orders.apfd(order, errors)
            rankings[name] = Ranking(order, scores, apfd)
        top_positions = positions[next(iter(rankings.values())).order[:PICTURE_COUNT]]
        return Prioritization(
            rankings,
            [source.get_input_name(position) for position in positions.tolist()],
            positions,
            predictions,
            labels,
            dict(source.class_names),
            _read_pictures(source, top_positions.tolist()),
            session.fitted_profile,
            harness.skipped,
            harness.notes,
        )


def _measure_inputs(
    session: AdequacySession, bound: Mapping[str, rankers.Ranker], has_labels: bool
) -> dict[str, Tensor]:
    """Return a column for each method, and the inputs' indices, predictions and labels."""

    def measure(batch: Batch) -> tuple[Tensor | None, dict[str, Any]]:
        activations = session.reader(batch)
        columns: dict[str, Any] = {name: each.measure(activations) for name, each in bound.items()}
        labels = batch.labels if has_labels else None
        return batch.positions, columns | {"predictions": activations.predictions, "labels": labels}

    harness = session.harness
    transforms = {name: ranker.transform for name, ranker in bound.items()}
    table = RecordTable(harness.device, harness.source.size, transforms)
    parameters = session.describe_job() | {
        "methods": list(bound),
        "mutants": [ranker.identity for ranker in bound.values()],
        "class names": fingerprint(has_labels, harness.source.class_names),
    }
    for positions, columns in map_batches(harness, measure, {"records": table}, parameters):
        table.append(positions, columns)
    return table.pop_columns()


def _enable_labels(harness: Harness, has_class_list: bool) -> bool:
    """Make the batches carry validated class labels, and return whether the data has any.

    Unlabelled inputs are often sorted into directories that are not classes. That is an error only
    if the user gave a class list.
    """
    class_count = count_classes(harness)
    if not harness.source.labelled or not class_count:
        return False
    try:
        harness.notes |= harness.source.map_labels(class_count)
    except InputError as error:
        if has_class_list:
            raise
        harness.notes["labels"] = f"none, so the order is not scored: {error}"
        return False
    validator = Labels()
    validator.task = Classification()
    harness.oracles = [validator]
    return True


def _describe_ties(scores: Tensor) -> str | None:
    """Return a note if tied scores leave inputs in data order."""
    if not (infinite_count := int(scores.isinf().sum())):
        is_constant = len(scores) > 1 and (scores == scores[0]).all()
        return "all inputs have the same score, so they are in data order" if is_constant else None
    return (
        f"{infinite_count:,} of {len(scores):,} inputs score inf, as when no training input has "
        "their predicted class, and so come first in data order"
    )


def _find_errors(predictions: Tensor | None, labels: Tensor | None) -> Tensor | None:
    return None if predictions is None or labels is None else predictions != labels


def _read_pictures(source: Source, indices: list[int]) -> list[Tensor]:
    """Read the images at `indices` again, if `source` consists of image files or 8-bit arrays."""
    if source.recipe is None or source.size is None:
        return []
    pictures: dict[int, Tensor] = {}
    for batch in source.read_inputs(sorted(indices)):
        if batch.positions is not None:
            images = get_tensors(batch.inputs)[0].permute(0, 3, 1, 2)
            pictures |= dict(zip(batch.positions.tolist(), images, strict=True))
    return [pictures[index] for index in indices if index in pictures]
