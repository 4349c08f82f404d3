"""The prioritization methods. Each measures every batch, then ranks all of the measurements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dnnfl_fast import kernels, mutation
from dnnfl_fast.adequacy import criteria, orders, surprise
from dnnfl_fast.adequacy.activations import BatchActivations, count_classes
from dnnfl_fast.adequacy.session import AdequacySession
from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.fingerprint import fingerprint
from dnnfl_fast.mutation.prediction import require_mutants

DEFAULT_MUTANT_COUNT = 100
MUTATION_RATIO = 0.01


@dataclass(frozen=True)
class RankerOptions:
    """The arguments of the methods that use random numbers."""

    seed: int
    mutant_count: int
    mutants: Sequence[mutation.Mutant] | None
    """If None, `mutant_count` mutants are sampled."""


def _rank_by_score(scores: Tensor) -> tuple[Tensor, Tensor]:
    return orders.argsort_descending(scores), scores


@dataclass(frozen=True)
class Ranker:
    """A method that is bound to a model."""

    measure: Callable[[BatchActivations], Tensor]
    """Returns a row per input. It must not keep state, since a batch may run again."""
    rank: Callable[[Tensor], tuple[Tensor, Tensor]] = _rank_by_score
    """Maps the rows of all inputs to their order and a score per input."""
    note: str | None = None
    transform: Callable[[Tensor], Tensor] | None = None
    """A row-wise step between `measure` and `rank` that is faster on many batches at once."""
    identity: str | None = None
    """A digest of what `measure` depends on besides the method's name and the session."""


@dataclass(frozen=True)
class PrioritizationMethod:
    name: str
    bind: Callable[[AdequacySession, RankerOptions], Ranker]
    criterion: criteria.Criterion | None = None
    """A criterion with the same requirements on the training profile and the forward pass."""


def _bind_deepgini(session: AdequacySession, options: RankerOptions) -> Ranker:
    session.harness.require_classes("deepgini")
    if orders.are_probabilities(session.harness.trace.outputs):
        return Ranker(lambda batch: orders.deepgini(batch.outputs))
    return Ranker(lambda batch: orders.deepgini(batch.outputs.double().softmax(1)))


def _bind_surprise(
    scorer_class: type[surprise.LSA | surprise.DSA],
    session: AdequacySession,
    options: RankerOptions,
) -> Ranker:
    train_traces, train_predictions = session.context.profile.get_traces(session.context.device)
    scorer = scorer_class(train_traces, train_predictions)
    if train_predictions is None or not count_classes(session.harness):
        return Ranker(lambda batch: scorer.score(batch.traces, None), note=scorer.note)
    # One batch has few inputs per class. In bulk, each class's training traces are read once.
    return Ranker(
        lambda batch: torch.cat([batch.traces, batch.outputs.argmax(1, keepdim=True).float()], 1),
        note=scorer.note,
        transform=lambda rows: scorer.score(rows[:, :-1], rows[:, -1]),
    )


def _bind_label_change_rate(session: AdequacySession, options: RankerOptions) -> Ranker:
    harness, mutants = session.harness, options.mutants
    harness.require_classes("lcr")
    predictor = mutation.Predictor(harness.model, harness.trace, harness.settings.exact)
    if mutants is None:
        model, trace, layers = harness.model, harness.trace, harness.options.get("layers")
        mutants = mutation.draw_mutants(
            model, trace, options.mutant_count, options.seed, ratio=MUTATION_RATIO, layers=layers
        )
    require_mutants(mutants, min_count=1)

    def measure(batch: BatchActivations) -> Tensor:
        return mutation.label_change_rate(predictor(mutants, batch.inputs), batch.outputs.argmax(1))

    identity = fingerprint([mutant.to_dict() for mutant in mutants])
    return Ranker(measure, note=f"{len(mutants):,} mutants", identity=identity)


def _bind_random(session: AdequacySession, options: RankerOptions) -> Ranker:
    def rank(rows: Tensor) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(options.seed)
        return _rank_by_score(
            torch.rand(len(rows), generator=generator, dtype=torch.float64, device="cpu")
        )

    return Ranker(lambda batch: batch.outputs.new_zeros(len(batch.outputs)), rank)


def _bind_ctm(
    criterion: criteria.Criterion, session: AdequacySession, options: RankerOptions
) -> Ranker:
    bound = criterion.bind(session.context)
    word_count = kernels.count_words(bound.items.span)
    scratch = torch.zeros(word_count, dtype=torch.int64, device=session.context.device)
    return Ranker(
        lambda batch: kernels.cover_items(bound.compute_marks(batch), scratch)[0], note=bound.note
    )


def _bind_cam(
    criterion: criteria.Criterion, session: AdequacySession, options: RankerOptions
) -> Ranker:
    bound = criterion.bind(session.context)
    span, stride = bound.items.span, bound.items.stride
    return Ranker(
        lambda batch: bound.compute_marks(batch).data,
        lambda rows: orders.compute_greedy_order(kernels.Marks(rows, span, stride)),
        bound.note,
    )


METHODS = {
    method.name: method
    for method in (
        PrioritizationMethod("deepgini", _bind_deepgini),
        PrioritizationMethod("lsa", partial(_bind_surprise, surprise.LSA), criteria.LSC()),
        PrioritizationMethod("dsa", partial(_bind_surprise, surprise.DSA), criteria.DSC()),
        PrioritizationMethod("lcr", _bind_label_change_rate),
        PrioritizationMethod("random", _bind_random),
    )
}
STRATEGIES = {"ctm": _bind_ctm, "cam": _bind_cam}
"""Each combines with any criterion into a method, such as cam-nc:0.5."""


def parse_method(text: object) -> PrioritizationMethod:
    """Return the method with a name such as "deepgini" or "cam-nc:0.5"."""
    if not isinstance(text, str):
        raise InputError(f"method must be a name, such as deepgini or cam-nc, got {text!r:.60}")
    strategy, _, criterion_text = (name := text.strip().lower()).partition("-")
    if name in METHODS:
        return METHODS[name]
    if strategy not in STRATEGIES or not criterion_text:
        raise make_unknown_name_error(
            "method", text, [*METHODS, *(f"{key}-CRITERION" for key in STRATEGIES)]
        )
    criterion = criteria.parse_criterion(criterion_text)
    bind = partial(STRATEGIES[strategy], criterion)
    return PrioritizationMethod(f"{strategy}-{criterion.name}", bind, criterion)
