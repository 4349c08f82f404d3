"""The combined loop: oracle, adequacy, selection, generation, retraining, report."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from dnnfl_fast import adequacy, comparison, mutation
from dnnfl_fast.data import Skipped
from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.generate import campaign, metrics
from dnnfl_fast.generate.black_box import Bet
from dnnfl_fast.generate.metrics import OracleScore, label_by_majority, score_oracle
from dnnfl_fast.generate.retraining import (
    RATE,
    Examples,
    concatenate_examples,
    enable_label_checks,
    load_examples,
    retrain,
    validate_training_options,
)
from dnnfl_fast.harness import Options, open_harness
from dnnfl_fast.oracles.majority import Majority
from dnnfl_fast.oracles.voters import Implementations
from dnnfl_fast.reported import Reported
from dnnfl_fast.runtime import copy_model
from dnnfl_fast.significance import count_fixed_and_broken

_MIN_POOL_SIZE = 20
_QUERIES = 500


@dataclass(frozen=True)
class Round:
    parents: int
    generated: int
    """The number of generated inputs that have a label and passed the FID limit."""
    fid: float | None
    failing: int
    """The number of misclassified parents and generated inputs. All of them are kept."""
    kept: int
    coverage: float
    """The test suite's LSC, including the kept inputs."""
    mutation_score: float | None
    validation: float
    """The retrained model's accuracy on the validation inputs."""
    adopted: bool


@dataclass(frozen=True, eq=False)
class Loop(Reported):
    reporter = "loop"

    model: nn.Module = field(repr=False)
    """A copy of the model, with the weights of the highest validation accuracy."""
    tests: Examples = field(repr=False)
    """The inputs that were kept, with their classes."""
    rounds: list[Round]
    validation: float
    """The accuracy on the validation inputs before the first round."""
    before: float
    """The accuracy on the held-out inputs, as is `after`. They influence no decision."""
    after: float
    fixed: int
    broken: int
    inputs: dict[str, int]
    oracle: OracleScore | None
    stopped: str
    notes: dict[str, str] = field(repr=False)
    skipped: list[Skipped] = field(repr=False)


def combined_loop(
    model: nn.Module,
    train: Any,
    pool: Any,
    held_out: Any,
    *,
    voters: Implementations | None = None,
    generator: Callable[[Tensor], Tensor] | None = None,
    max_fid: float | None = None,
    features: nn.Module | None = None,
    parents: int = 100,
    epsilon: float | None = None,
    queries: int | None = None,
    mutants: int = 20,
    epochs: int = 1,
    rate: float = RATE,
    rounds: int = 10,
    patience: int = 2,
    seed: int = 0,
    **options: Unpack[Options],
) -> Loop:
    """Test and retrain a copy of the model until `patience` consecutive rounds bring no gain.

    Each round selects the unused pool inputs that DeepGini ranks first, and derives new inputs
    from them. It keeps those that fail or add surprise coverage, retrains on `train` and all kept
    inputs, and adopts the result if its validation accuracy is higher.

    Args:
        model: A classifier. It is not modified.
        train: Labeled training data.
        pool: Data to select from, labeled or else voted on. A quarter is used for validation.
        held_out: Labeled data for the final accuracies only.
        voters: Models or functions whose majority labels the inputs that have no label.
        generator: A function from parents to new inputs, instead of BET. It requires `voters`.
        max_fid: Discard a generated batch whose FID from its parents exceeds this.
        features: The feature extractor for the FID.
        parents: The number of pool inputs selected per round.
        epsilon: BET's maximum change of a pixel.
        queries: BET's budget per parent; 500 by default.
        mutants: The number of mutants for each round's mutation score.
        epochs: The training epochs per round.
        rate: The learning rate, as for `retrain`.
        rounds: The maximum number of rounds.
        patience: The number of consecutive rounds without gain after which to stop.
        seed: Seeds the validation split, the search, the mutants and the training.
        **options: As for `localize`; `layers` selects the modules to retrain.

    Returns:
        The best model, the kept tests, and the metrics of each round.
    """
    validate_training_options(epochs, rate, seed, options)
    counts = {"parents": parents, "mutants": mutants, "rounds": rounds, "patience": patience}
    for name, value in counts.items():
        require_count(name, value)
    bounds = {"epsilon": epsilon, "queries": queries}
    overrides: dict[str, Any] = {name: value for name, value in bounds.items() if value is not None}
    if overrides and generator is not None:
        raise InputError("epsilon and queries are for BET, which a generator replaces")
    search = replace(Bet(queries=_QUERIES, seed=seed, targets=1), **overrides)
    majority = None if voters is None else Majority(voters)
    if generator is not None and majority is None:
        raise InputError("a generator's inputs have no labels, so the loop needs voters")
    if generator is None and (max_fid is not None or features is not None):
        raise InputError("max_fid and features are for a generator's inputs")
    report_progress = options.pop("progress", None) or (lambda done, total: None)
    layers = options.pop("layers", None)
    parts, notes, skipped = _load_datasets(
        model, options, train=train, pool=pool, held_out=held_out
    )
    train, pool, held_out = parts
    if (is_duplicate := metrics.find_duplicates(held_out, [train, pool])).any():
        if is_duplicate.all():
            raise InputError("every input of held_out is in train or pool too, so none is held out")
        held_out = held_out.select_rows(~is_duplicate)
        notes["held_out"] = f"without {int(is_duplicate.sum()):,} that are in train or pool too"

    oracle = None
    if majority:
        oracle = score_oracle(majority, train if pool.labels[0] < 0 else pool, options)
    if pool.labels[0] < 0:
        if majority is None:
            raise InputError("the pool has no labels, so the loop needs voters")
        pool = label_by_majority(majority, pool.inputs, options)
    if len(pool.inputs) < _MIN_POOL_SIZE:
        raise InputError(
            f"the pool needs {_MIN_POOL_SIZE} or more inputs with a label or a majority vote, "
            f"but has {len(pool.inputs)}"
        )
    random_generator = torch.Generator().manual_seed(int(seed) % (1 << 64))
    order = torch.randperm(len(pool.inputs), generator=random_generator, device="cpu")
    validation, unused = (
        pool.select_rows(order[: len(order) // 4]),
        pool.select_rows(order[len(order) // 4 :]),
    )
    sizes = {"training": train, "pool": unused, "validation": validation, "held_out": held_out}
    generate_inputs = _InputGenerator(search, generator, majority, max_fid, features, options)

    best_model, tests, history = (
        copy_model(model).eval(),
        unused.select_rows(slice(0)),
        list[Round](),
    )
    initial_accuracy = accuracy = metrics.compute_accuracy(
        metrics.find_failures(best_model, validation, options)
    )
    stop_reason = f"after {rounds} round{'s' * (rounds > 1)}"
    for round_index in range(rounds):
        report_progress(round_index, rounds)
        ranked = adequacy.prioritize(best_model, unused.inputs, **options).order
        selected, unused = (
            unused.select_rows(ranked[:parents]),
            unused.select_rows(ranked[parents:]),
        )
        new, fid = generate_inputs(best_model, selected)
        candidates, suite = (
            concatenate_examples([selected, new]),
            concatenate_examples([validation, tests]),
        )
        failing = metrics.find_failures(best_model, candidates, options)
        adds_coverage, coverage = metrics.find_new_surprise(
            best_model, train, suite, candidates, failing, options
        )
        kept = candidates.select_rows(failing | adds_coverage)
        tests = concatenate_examples([tests, kept])
        assessment = mutation.assess(
            best_model, concatenate_examples([suite, kept]), count=mutants, seed=seed, **options
        )
        settings: Options = options | {"layers": layers}
        trained = retrain(
            best_model, train, tests, epochs=epochs, rate=rate, seed=seed + round_index, **settings
        )
        new_accuracy = metrics.compute_accuracy(metrics.find_failures(trained, validation, options))
        if adopted := new_accuracy > accuracy:
            best_model, accuracy = trained, new_accuracy
        round_counts = (
            len(selected.inputs),
            len(new.inputs),
            fid,
            int(failing.sum()),
            len(kept.inputs),
        )
        history.append(
            Round(*round_counts, coverage, assessment.scores.mutation_score, new_accuracy, adopted)
        )
        if len(history) >= patience and not any(each.adopted for each in history[-patience:]):
            stop_reason = f"after {patience} round{'s' * (patience > 1)} without gain"
            break
        if not len(unused.inputs):
            stop_reason = "when the pool was exhausted"
            break
    report_progress(rounds, rounds)

    before, after = (metrics.find_failures(each, held_out, options) for each in (model, best_model))
    return Loop(
        best_model,
        Examples(tests.inputs.cpu(), tests.labels.cpu()),
        history,
        initial_accuracy,
        metrics.compute_accuracy(before),
        metrics.compute_accuracy(after),
        *count_fixed_and_broken(before, after),
        {name: len(part.inputs) for name, part in sizes.items()},
        oracle,
        stop_reason,
        notes,
        skipped,
    )


@dataclass(frozen=True)
class _InputGenerator:
    """Derives labeled inputs from parents."""

    search: Bet
    generator: Callable[[Tensor], Tensor] | None
    majority: Majority | None
    max_fid: float | None
    features: nn.Module | None
    options: Options

    def __call__(self, model: nn.Module, parents: Examples) -> tuple[Examples, float | None]:
        """Return the new inputs, and their FID if it was measured."""
        if self.generator is None or self.majority is None:
            findings = campaign.run_campaign(self.search, model, parents, self.options)
            return Examples(findings.inputs, findings.labels), None
        with torch.no_grad():
            inputs = self.generator(parents.inputs.clone())
        if not isinstance(inputs, Tensor) or inputs.shape[1:] != parents.inputs.shape[1:]:
            raise InputError("generator must return a tensor of inputs, shaped like the parents")
        inputs = inputs.to(parents.inputs)
        inputs, fid = inputs[inputs.flatten(1).isfinite().all(1)], None
        needs_fid = self.max_fid is not None or self.features is not None
        if needs_fid and min(len(inputs), len(parents.inputs)) > 1:
            fid = comparison.fid(parents.inputs, inputs, features=self.features, **self.options)
        if self.max_fid is not None and (fid is None or fid > self.max_fid):
            inputs = inputs[:0]
        return label_by_majority(self.majority, inputs, self.options), fid


def _load_datasets(
    model: nn.Module, options: Options, **parts: Any
) -> tuple[list[Examples], dict[str, str], list[Skipped]]:
    """Load `parts` as tensors, and store their normalization in `options` for later passes."""
    datasets, notes, skipped, normalizations = [], dict[str, str](), [], set()
    for name, data in parts.items():
        with open_harness(model, data, enable_label_checks(options)) as harness:
            if name != "pool" and not harness.source.labelled:
                raise InputError(f"{name} needs labels")
            datasets.append(load_examples(harness))
        normalizations.add(harness.normalization)
        notes |= harness.notes
        skipped += harness.skipped
    concatenate_examples([part.select_rows(slice(0)) for part in datasets])
    if len(normalizations := normalizations - {None}) > 1:
        raise InputError("train, pool and held_out must share one mean, std and channel order")
    for normalization in filter(None, normalizations):
        options["normalize"] = normalization
    return datasets, notes, skipped
