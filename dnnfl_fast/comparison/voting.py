"""A vote among implementations on every input."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor

from dnnfl_fast import tasks
from dnnfl_fast.comparison.reading import VoterInputReader, open_reader
from dnnfl_fast.comparison.results import Comparison, Dispute, VoterSummary
from dnnfl_fast.data import Batch
from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.harness import Harness, Options, map_batches
from dnnfl_fast.harness.oracle_setup import FIT_ROW_COUNT, count_label_classes, read_sample
from dnnfl_fast.harness.settings import PRECISIONS
from dnnfl_fast.oracles.majority import Majority, Vote, are_class_indices
from dnnfl_fast.oracles.voters import Ballot, Implementations, Voter
from dnnfl_fast.runtime.batching import BatchPlanner
from dnnfl_fast.tasks.outputs import are_integers, find_images, find_output
from dnnfl_fast.trees import Tensors

_MAX_PICTURE_COUNT = 12


def compare(
    implementations: Implementations,
    data: Any,
    *,
    share: float = 0.5,
    keep: int = 10_000,
    **options: Unpack[Options],
) -> Comparison:
    """Run three or more implementations on `data`, and name those that disagree with the majority.

    Args:
        implementations: Modules, or functions of a batch, in a list or by name. They are not
            modified.
        data: Any kind of data that `collect` takes. Labels are optional.
        share: The winning answer needs more than this fraction of all implementations.
        keep: The maximum number of disputes to list. All are counted.
        **options: The options of `collect` for reading data and running models. The vote is on the
            predictions of `task`, which is inferred by default. With `tolerance`, it is on the
            outputs, which agree if no element differs by more.

    Returns:
        Each implementation's counts, and the inputs on which they disagree.
    """
    majority = Majority(implementations, share, options.pop("tolerance", None))
    require_count("keep", keep, least=0)
    with (
        open_reader(majority.implementations, data, options) as reader,
        contextlib.ExitStack() as stack,
    ):
        _open_voters(majority, reader, stack, options)
        counter = _VoteCounter(majority, reader.harness, keep)

        def run_vote(batch: Batch) -> tuple[Batch, dict[str, Ballot], Vote]:
            ballots = {v.name: v(reader.get_inputs(v.name, batch)) for v in majority.voters}
            return batch, ballots, majority.count_votes(batch.inputs, ballots)

        for batch_result in map_batches(reader.harness, run_vote):
            counter.add_batch(*batch_result)
    return counter.create_result()


def _open_voters(
    majority: Majority, reader: VoterInputReader, stack: contextlib.ExitStack, options: Options
) -> None:
    """Open the voters on `stack`, and set the task and the batch size from their first outputs."""
    harness = reader.harness
    device = harness.device if options.get("device") else None
    dtype = PRECISIONS[harness.settings.precision] if options.get("precision") else None
    examples = {voter.name: reader.get_examples(voter.name) for voter in majority.voters}
    ballots = {}
    for voter in majority.voters:
        stack.enter_context(voter.open(None, device, dtype, harness.source.input_name))
        ballots[voter.name] = voter(examples[voter.name])
        if origin := getattr(majority.implementations[voter.name], "weights_origin", None):
            harness.notes[f"weights of {voter.name}"] = origin
    outputs = {
        v: ballot for v in majority.voters if (ballot := ballots[v.name].outputs) is not None
    }
    if outputs and options.get("batch_size") is None:
        size = min(
            BatchPlanner.for_inference(examples[v.name], o).batch_size for v, o in outputs.items()
        )
        harness.settings = replace(harness.settings, batch_size=size)
    if outputs and majority.tolerance is None:
        task = _resolve_task(options.get("task"), reader, outputs)
        majority.set_task(task, examples, ballots)
        if task.is_spatial:
            reader.require_same_geometry(task.name)
        widths = {
            count_label_classes(task, each)
            for each in outputs.values()
            if not are_class_indices(each)
        }
        if len(widths) == 1:
            reader.map_labels(widths.pop(), task.name)
        if isinstance(task, tasks.Classification) and not harness.settings.exact:
            for voter in majority.voters:
                voter.fuse(examples[voter.name])
    fused = [voter.name for voter in majority.voters if voter.is_fused]
    harness.notes["runner"] = f"fused for {', '.join(fused)}" if fused else "each as it is"


def _resolve_task(
    requested: str | tasks.Task | None, reader: VoterInputReader, outputs: Mapping[Voter, Tensors]
) -> tasks.Task:
    """The fitted task, from the first voter in `outputs` that returns more than class indices."""
    harness = reader.harness
    voter = next((voter for voter, each in outputs.items() if not are_class_indices(each)), None)
    if voter is None:
        return tasks.Classification()
    labels = harness.source.get_example_labels()
    inputs = voter.convert_inputs(reader.get_examples(voter.name))
    task, reason = tasks.resolve_task(requested, voter.get_module(), inputs, outputs[voter], labels)
    if task is None:
        scores = find_output(outputs[voter], ("logits",), (2,))
        has_scores = scores is not None and scores.shape[1] > 1
        # The vote needs no labels, so one-hot labels are no reason to refuse it.
        if not (has_scores and isinstance(labels, Tensor) and are_integers(labels)):
            error = tasks.make_missing_task_error(outputs[voter], labels)
            raise InputError(f"{error}; or give a tolerance to compare the outputs' values")
        task = tasks.Classification()
    harness.notes["task"] = f"{task.name} ({reason})"

    def generate_outputs() -> Iterator[tuple[Tensors, None]]:
        source = reader.get_source(voter.name)
        size = harness.settings.batch_size
        for batch in read_sample(source, FIT_ROW_COUNT, size, harness.device):
            if (ballot := voter(batch.inputs)).outputs is not None:
                yield ballot.outputs, None

    return task.fit(generate_outputs())


class _VoteCounter:
    """Sums the votes of all batches, and lists the first `max_dispute_count` disputes."""

    def __init__(self, majority: Majority, harness: Harness, max_dispute_count: int) -> None:
        self._majority, self._harness = majority, harness
        self._max_dispute_count = max_dispute_count
        self._names = list(majority.implementations)
        voter_count = len(self._names)
        self._input_count = self._labeled_count = self._disputed_count = self._undecided_count = 0
        counts = torch.zeros(3, voter_count, dtype=torch.long)
        self._dissent_counts, self._crash_counts, self._correct_counts = counts
        self._agreement = torch.zeros(voter_count, voter_count, dtype=torch.long)
        self._errors: dict[str, str] = {}
        self._disputes: list[Dispute] = []

    def add_batch(self, batch: Batch, ballots: Mapping[str, Ballot], vote: Vote) -> None:
        self._errors = {n: b.error for n, b in ballots.items() if b.error} | self._errors
        self._input_count += len(batch)
        self._undecided_count += int((~vote.decided).sum())
        self._dissent_counts += vote.dissent.sum(1).cpu()
        self._crash_counts += vote.crashed.sum(1).cpu()
        self._agreement += vote.agree.sum(2).cpu()
        correct = None
        if batch.labels is not None and self._majority.tolerance is None:
            try:
                correct = self._find_correct(batch, ballots, vote) & ~vote.crashed
            except InputError as error:
                self._harness.notes["labels"] = f"not used: {error}"
        if correct is not None:
            self._labeled_count += len(batch)
            self._correct_counts += correct.sum(1).cpu()
        disputed = (vote.dissent.any(0) | ~vote.decided).nonzero().flatten()
        self._disputed_count += len(disputed)
        if len(rows := disputed[: self._max_dispute_count - len(self._disputes)]):
            has_labels = correct is not None and self._majority.votes_on_classes
            answers = self._compute_answers(batch, ballots, vote)
            self._add_disputes(batch, vote, answers, rows, has_labels)

    def _find_correct(self, batch: Batch, ballots: Mapping[str, Ballot], vote: Vote) -> Tensor:
        """(voters, inputs): whether a voter passes the test against the labels."""
        labels = batch.labels
        assert labels is not None
        if self._majority.votes_on_classes:
            is_scalar = isinstance(labels, Tensor) and labels.numel() == len(batch)
            if not (isinstance(labels, Tensor) and is_scalar and are_integers(labels)):
                raise InputError("not one class index per input")
            return self._compute_answers(batch, ballots, vote) == labels.flatten()
        correct = torch.zeros_like(vote.crashed)
        for index, (name, ballot) in enumerate(ballots.items()):
            if (outputs := ballot.outputs) is not None:
                task = self._majority.get_voter_task(name)
                task.check_labels(labels, outputs)
                targets = task.prepare_targets(batch.inputs, labels, outputs)
                correct[index] = ~task.find_failures(outputs, targets)
        return correct

    def _compute_answers(self, batch: Batch, ballots: Mapping[str, Ballot], vote: Vote) -> Tensor:
        """(voters, inputs): the values of `Dispute.answers`."""
        if self._majority.votes_on_classes:
            return torch.stack([torch.as_tensor(classes) for classes in vote.answers])
        answers = torch.zeros_like(vote.crashed, dtype=torch.float64)
        for index, (name, ballot) in enumerate(ballots.items()):
            if (outputs := ballot.outputs) is not None:
                answers[index] = self._majority.compute_differences(
                    batch.inputs, name, outputs, vote
                )
        return answers.nan_to_num()

    def _add_disputes(
        self, batch: Batch, vote: Vote, answers: Tensor, rows: Tensor, has_labels: bool
    ) -> None:
        assert batch.positions is not None
        labels = batch.labels if has_labels else None
        columns = answers.T, vote.crashed.T, vote.dissent.T, batch.positions
        for row, values, crashed, dissent, position in zip(
            rows.tolist(), *(column[rows].tolist() for column in columns), strict=True
        ):
            voters = list(enumerate(self._names))
            has_class = self._majority.votes_on_classes and any(dissent)
            has_picture = len(self._disputes) < _MAX_PICTURE_COUNT
            self._disputes.append(
                Dispute(
                    self._harness.source.get_input_name(position),
                    position,
                    tuple(name for index, name in voters if dissent[index]),
                    values[dissent.index(False)] if has_class else None,
                    {name: None if crashed[index] else values[index] for index, name in voters},
                    None if labels is None else int(labels[row]),
                    self._get_pixels(batch.inputs, row) if has_picture else None,
                )
            )

    def _get_pixels(self, inputs: Tensors, row: int) -> Tensor | None:
        """None unless the input has an image whose pixel range is known."""
        images = find_images(inputs)
        if images is None or images.shape[1] not in (1, 3) or not images.is_floating_point():
            return None
        image = images[row]
        if normalization := self._harness.normalization:
            return normalization.pixels(image[None])[0].clamp(0, 1).cpu()
        return image.to("cpu", copy=True) if image.min() >= 0 and image.max() <= 1 else None

    def create_result(self) -> Comparison:
        if (self._crash_counts == self._input_count).all():
            errors = "; ".join(f"{name} raised {error}" for name, error in self._errors.items())
            raise InputError(f"no implementation answered any input: {errors or 'all gave NaN'}")
        is_labeled = self._labeled_count == self._input_count
        summaries = [
            VoterSummary(
                name,
                int(self._dissent_counts[index]),
                int(self._crash_counts[index]),
                self._errors.get(name),
                int(self._correct_counts[index]) if is_labeled else None,
            )
            for index, name in enumerate(self._names)
        ]
        harness, majority = self._harness, self._majority
        return Comparison(
            summaries,
            self._input_count,
            self._disputed_count,
            self._undecided_count,
            self._disputes,
            self._agreement,
            majority.tolerance,
            harness.source.class_names,
            harness.skipped,
            harness.notes,
            majority.task.name if majority.task else None,
            majority.votes_on_classes,
        )
