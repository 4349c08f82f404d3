"""The majority oracle: the answer of most of several implementations is the expected one."""

import contextlib
import itertools
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dnnfl_fast import tasks
from dnnfl_fast.data import Batch
from dnnfl_fast.errors import InputError
from dnnfl_fast.fingerprint import compute_code_digest, fingerprint
from dnnfl_fast.graph.calling import get_main_output
from dnnfl_fast.graph.scores import find_invalid_rows
from dnnfl_fast.oracles.base import Oracle, OracleContext, mark_excluded
from dnnfl_fast.oracles.voters import Ballot, Implementations, Voter, name_implementations
from dnnfl_fast.runtime import Executor
from dnnfl_fast.tasks.outputs import flatten_rows, get_named_tensors
from dnnfl_fast.tasks.scores import ScoreTask
from dnnfl_fast.trees import Tensors, TensorTree, concatenate_rows

NO_LABEL = -1
MIN_VOTER_COUNT = 3
_MODEL_NAME = "the model"
_UNDECIDED_PATH = "majority.undecided"


@dataclass(frozen=True, eq=False)
class Vote:
    """The result of voting on a batch of inputs."""

    answers: list[Tensors]
    """For each voter: its classes, its task's predictions or, with a tolerance, its outputs."""
    crashed: Tensor
    """(voters, inputs): it raised an error or gave no finite answer."""
    agree: Tensor
    """(voters, voters, inputs). A voter that crashed agrees with none, not even itself."""
    winners: Tensor
    """For each input, the index of a voter that agrees with the most others."""
    decided: Tensor
    """For each input, whether there is a majority."""
    dissent: Tensor
    """(voters, inputs): there is a majority, and this voter is not in it."""

    def select_winning_answers(self) -> Tensors:
        """The winner's classes or predictions for each input."""
        rows = torch.arange(len(self.winners), device=self.winners.device)
        selected: Tensors = concatenate_rows(self.answers)[self.winners * len(rows) + rows]
        return selected


class Majority(Oracle):
    """An input fails if the model disagrees with the majority of three or more voters.

    Voters agree if their predictions do, as the run's task defines that; a classifier may return
    scores or integer labels. The answer that agrees with the most others wins. Without a majority
    the input is excluded. A voter that raises an error or returns NaN dissents.

    Args:
        voters: Modules, or functions of a batch, in a list or by name. The model under test votes
            only if it is among them.
        share: The winner needs more than this fraction of all voters, and no tie.
        tolerance: If given, two voters agree if no element of any output differs by more.
    """

    name = "majority"

    def __init__(
        self, voters: Implementations, share: float = 0.5, tolerance: float | None = None
    ) -> None:
        self.implementations = name_implementations(voters)
        if (count := len(self.implementations)) < MIN_VOTER_COUNT:
            raise InputError(
                f"a majority needs {MIN_VOTER_COUNT} or more implementations, got {count}; "
                "to compare two, give one as the other's reference"
            )
        if not isinstance(share, numbers.Real) or not 0 <= share < 1:
            raise InputError(f"share must be at least 0 and below 1, got {share!r}")
        tasks.validate_tolerance(tolerance)
        self.share: float = share
        self.tolerance: float | None = tolerance
        self.requires_task = self.supports_trials = tolerance is None
        self.requires_all_outputs = tolerance is not None
        self.voters: list[Voter] = [
            Voter(*item, all_outputs=True) for item in self.implementations.items()
        ]
        self.task = tasks.Classification() if tolerance is None else None
        self._voter_tasks: dict[str, tasks.Task] = {}
        self._model: nn.Module | None = None
        self._exact_executor: Executor | None = None
        self._open_voters: frozenset[Voter] = frozenset()

    @property
    def votes_on_classes(self) -> bool:
        return self.task is not None and self.task.predicts_class

    def get_voter_task(self, name: str) -> tasks.Task:
        """The task as configured for the voter `name`."""
        return self._voter_tasks.get(name) or self.get_task()

    def set_task(
        self, task: tasks.Task, inputs: Mapping[str, Tensors], ballots: Mapping[str, Ballot]
    ) -> None:
        """Vote on `task`. `inputs` and `ballots` are an example batch for each voter, by name."""
        self.task, self._voter_tasks = task, {}
        if isinstance(task, ScoreTask) and not isinstance(task, tasks.Classification):
            # One voter may return logits, and another probabilities.
            for voter in self.voters:
                outputs = ballots[voter.name].outputs
                if outputs is not None and not are_class_indices(outputs):
                    self._voter_tasks[voter.name] = replace(task, score_type=None).configure(
                        voter.get_module(), voter.convert_inputs(inputs[voter.name]), outputs
                    )

    @contextlib.contextmanager
    def open(self, context: OracleContext) -> Iterator[None]:
        model, inputs = context.model, context.trace.inputs
        with contextlib.ExitStack() as stack:
            # Other analyses may call `labels` later, outside any run.
            stack.callback(vars(self).update, dict(vars(self)))
            self._model, model_modules = model, set(model.modules())
            if self.tolerance is not None:
                # The harness may run a fused copy, whose rounding is not the model's fault.
                self._exact_executor = Executor(model, context.trace, exact=True)
            can_fuse = self.tolerance is None and isinstance(context.task, tasks.Classification)
            for voter, each in zip(self.voters, self.implementations.values(), strict=True):
                # Borrowing the model's modules again would replace their traced weights.
                if not isinstance(each, nn.Module) or model_modules.isdisjoint(each.modules()):
                    examples = inputs if can_fuse else None
                    stack.enter_context(voter.open(examples, input_name=context.input_name))
                    self._open_voters |= {voter}
            ballots = self._collect_ballots(inputs)
            self._require_quorum(ballots)
            if self.tolerance is None and context.task:
                self.set_task(context.task, dict.fromkeys(ballots, inputs), ballots)
            self.identity = fingerprint(
                self.share,
                self.tolerance,
                [
                    each.state_dict() if isinstance(each, nn.Module) else compute_code_digest(each)
                    for each in self.implementations.values()
                ],
            )
            yield

    def compute_targets(self, batch: Batch, outputs: Tensors) -> Tensors | None:
        """The winning classes, with `NO_LABEL`; else the winning predictions, and a flag."""
        if self.tolerance is not None:
            return None
        ballots = self._collect_ballots(batch.inputs, outputs)
        if self.votes_on_classes:
            self._require_one_class_count({_MODEL_NAME: Ballot(outputs), **ballots})
        vote = self.count_votes(batch.inputs, ballots)
        expected = vote.select_winning_answers()
        if all(ballot.outputs is None for ballot in ballots.values()):
            expected = self.get_task().predict(outputs, batch.inputs)  # Every row is excluded.
        if self.votes_on_classes and isinstance(expected, Tensor):
            return expected.where(vote.decided, NO_LABEL)
        return TensorTree({**get_named_tensors(expected), _UNDECIDED_PATH: ~vote.decided})

    def find_failures(self, inputs: Tensors, outputs: Tensors, targets: Tensors | None) -> Tensor:
        return self.get_task().find_disagreements(outputs, _get_predictions(targets))

    def compute_loss(self, inputs: Tensors, outputs: Tensors, targets: Tensors | None) -> Tensor:
        return self.get_task().compute_loss(outputs, _get_predictions(targets))

    def find_excluded(self, targets: Tensors | None) -> Tensor:
        assert targets is not None
        return targets == NO_LABEL if isinstance(targets, Tensor) else targets[_UNDECIDED_PATH]

    def compute_outcomes(
        self, batch: Batch, outputs: Tensors, follow_up_outputs: Tensors | None
    ) -> Tensor:
        if self._exact_executor is None or self.tolerance is None:
            return super().compute_outcomes(batch, outputs, follow_up_outputs)
        outputs = self._exact_executor(batch.inputs)
        ballots = self._collect_ballots(batch.inputs, outputs)
        vote = self.count_votes(batch.inputs, ballots)
        if all(ballot.outputs is None for ballot in ballots.values()):
            return mark_excluded(vote.decided, ~vote.decided)
        differences = self.compute_differences(batch.inputs, _MODEL_NAME, outputs, vote)
        return mark_excluded(~(differences <= self.tolerance), ~vote.decided)

    def vote(self, inputs: Tensors) -> Vote:
        """Run every voter on one batch of `inputs`, in eval mode, and count the votes."""
        with contextlib.ExitStack() as stack:
            for voter in self.voters:
                if voter not in self._open_voters:
                    stack.enter_context(voter.open())
            return self.count_votes(inputs, {voter.name: voter(inputs) for voter in self.voters})

    def labels(self, inputs: Tensors) -> Tensor:
        """The majority's class for each input of one batch, or `NO_LABEL` without a majority."""
        if not self.votes_on_classes:
            raise InputError("with a tolerance, the majority is on values and gives no labels")
        vote = self.vote(inputs)
        classes = vote.select_winning_answers()
        assert isinstance(classes, Tensor)
        return classes.where(vote.decided, NO_LABEL)

    def count_votes(self, inputs: Tensors, ballots: Mapping[str, Ballot]) -> Vote:
        """Decide from the voters' `ballots` for `inputs`."""
        if self.votes_on_classes:
            self._require_one_class_count(ballots)
        answers, crashed = self._read_ballots(inputs, ballots)
        names, outputs = list(ballots), [ballot.outputs for ballot in ballots.values()]
        agree = torch.diag_embed(~crashed.T, dim1=0, dim2=1)
        for i, j in itertools.combinations(range(len(names)), 2):
            if (first := outputs[i]) is None or (second := outputs[j]) is None:
                continue
            if self.tolerance is not None:
                differences = _compute_difference(inputs, names[i], first, names[j], second)
                differ = ~(differences <= self.tolerance)
            elif self.votes_on_classes:
                differ = torch.as_tensor(answers[i] != answers[j])
            else:
                differ = self.get_voter_task(names[i]).find_disagreements(first, answers[j])
                differ |= self.get_voter_task(names[j]).find_disagreements(second, answers[i])
            agree[i, j] = agree[j, i] = ~(differ | crashed[i] | crashed[j])
        support = agree.sum(1)
        max_support, winners = support.max(0)
        supporters = agree[winners, :, torch.arange(len(winners), device=winners.device)].T
        is_tied = ((support == max_support) & (agree != supporters).any(1)).any(0)
        decided = (max_support.double() / len(names) > self.share) & ~is_tied
        return Vote(answers, crashed, agree, winners, decided, ~supporters & decided)

    def compute_differences(
        self, inputs: Tensors, name: str, outputs: Tensors, vote: Vote
    ) -> Tensor:
        """How far the `outputs` of the voter `name` are from the winning answer for each input.

        With a tolerance that is the largest difference of any element; else the task's loss.
        """
        if self.tolerance is None:
            return self.get_voter_task(name).compute_loss(outputs, vote.select_winning_answers())
        differences = [
            _compute_difference(inputs, name, outputs, other_name, answers)
            for other_name, answers in zip(self.implementations, vote.answers, strict=True)
        ]
        return torch.stack(differences).gather(0, vote.winners[None])[0]

    def _collect_ballots(
        self, inputs: Tensors, model_outputs: Tensors | None = None
    ) -> dict[str, Ballot]:
        ballots = {}
        for voter in self.voters:
            if model_outputs is not None and self.implementations[voter.name] is self._model:
                ballots[voter.name] = Ballot(model_outputs)
            elif voter in self._open_voters:
                ballots[voter.name] = voter(inputs)
            else:
                with voter.open():
                    ballots[voter.name] = voter(inputs)
        return ballots

    def _read_ballots(
        self, inputs: Tensors, ballots: Mapping[str, Ballot]
    ) -> tuple[list[Tensors], Tensor]:
        """Each voter's answers, and where it crashed. One without outputs gets a placeholder."""
        answers, crashed = {}, []
        for name, ballot in ballots.items():
            flags = [] if ballot.raised is None else [ballot.raised]
            if ballot.outputs is not None:
                answers[name], invalid = self._read_outputs(inputs, name, ballot.outputs)
                flags.append(invalid)
            crashed.append(torch.stack(flags).any(0))
        placeholder = next(iter(answers.values()), crashed[0].long())
        return [answers.get(name, placeholder) for name in ballots], torch.stack(crashed)

    def _read_outputs(self, inputs: Tensors, name: str, outputs: Tensors) -> tuple[Tensors, Tensor]:
        """What `outputs` vote for, and which rows are not finite."""
        if self.task is None:
            return outputs, find_invalid_rows(outputs)
        task = self.get_voter_task(name)
        if isinstance(task, tasks.Classification) or are_class_indices(outputs):
            outputs = get_main_output(outputs)
            if self.votes_on_classes and are_class_indices(outputs):
                return outputs.flatten().long(), find_invalid_rows(outputs)
            if outputs.ndim != 2 or outputs.shape[1] < 2:
                raise InputError(
                    f"{name} gives shape {tuple(outputs.shape[1:])} of {outputs.dtype} per input, "
                    "which is neither class scores nor an integer label: give a tolerance to "
                    "compare values, or a task"
                )
        return task.predict(outputs, inputs), task.find_invalid_rows(outputs)

    def _require_one_class_count(self, ballots: Mapping[str, Ballot]) -> None:
        """Integer labels and single scores are compatible with any number of classes."""
        shapes = {
            tuple(size for size in get_main_output(ballot.outputs).shape[1:] if size != 1): name
            for name, ballot in ballots.items()
            if ballot.outputs is not None
        }
        shapes.pop((), None)
        if len(shapes) > 1:
            listed = ", ".join(f"{name} gives {shape}" for shape, name in shapes.items())
            raise InputError(f"the outputs for one input must have one shape, but {listed}")

    def _require_quorum(self, ballots: Mapping[str, Ballot]) -> None:
        """Voters that cannot run at all would exclude every input, without saying why."""
        errors = [f"{name} raised {b.error}" for name, b in ballots.items() if b.outputs is None]
        if (len(ballots) - len(errors)) / len(ballots) <= self.share:
            raise InputError(f"too few voters can run for a majority: {'; '.join(errors)}")


def are_class_indices(outputs: Tensors) -> bool:
    """Whether `outputs` are one integer per input."""
    if not isinstance(outputs, Tensor) or outputs.is_floating_point():
        return False
    return flatten_rows(outputs).shape[1] == 1


def _get_predictions(targets: Tensors | None) -> Tensors:
    """The task's targets within the result of `Majority.compute_targets`."""
    assert targets is not None
    if isinstance(targets, Tensor):
        return targets.clamp(min=0)
    tensors = {path: tensor for path, tensor in targets.tensors.items() if path != _UNDECIDED_PATH}
    return tensors[""] if "" in tensors else TensorTree(tensors)


def _compute_difference(
    inputs: Tensors, name: str, outputs: Tensors, other_name: str, other_outputs: Tensors
) -> Tensor:
    mask = tasks.get_attention_mask(inputs)
    try:
        return tasks.compute_max_difference(outputs, other_outputs, mask)
    except InputError as error:
        raise InputError(
            f"the outputs for one input must have one shape, but with {name} as the model and "
            f"{other_name} as the reference, {error}"
        ) from error
