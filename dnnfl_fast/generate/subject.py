"""The model under test and those that it is compared with, as one function of pixels."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dnnfl_fast import oracles
from dnnfl_fast.adequacy.orders import are_probabilities
from dnnfl_fast.data import Batch
from dnnfl_fast.errors import InputError, ModelError, make_unknown_name_error
from dnnfl_fast.generate.pixels import (
    convert_to_inputs,
    convert_to_pixels,
    get_example_inputs,
    require_tensor,
)
from dnnfl_fast.generate.versions import VERSIONS, version
from dnnfl_fast.harness import Harness, Options, disable_oracles, open_harness
from dnnfl_fast.oracles.voters import Implementation, Voter, name_implementations

Against = str | Implementation | Sequence[str | Implementation] | Mapping[str, str | Implementation]
"""Models, functions, or the names of versions of the model under test."""

MODEL = "the model"
_CALIBRATION_COUNT = 128


@dataclass(eq=False)
class Subject:
    harness: Harness
    examples: Tensor
    """The traced inputs."""
    implementations: dict[str, Implementation]
    """The model under test comes first. Modules are borrowed."""
    versions: dict[str, nn.Module]
    voters: list[Voter]
    classes: int = 0
    _returns_probabilities: list[bool] | None = None
    _first_query: tuple[Tensor, Tensor] | None = None

    @property
    def shape(self) -> torch.Size:
        """The shape of one input."""
        return self.examples.shape[1:]

    def __call__(self, pixels: Tensor, exact: bool = False) -> Tensor:
        """Query each image once. Returns float64 log-probabilities, models × images × classes.

        If `exact`, the models run unfused.
        """
        voters = [Voter(*item) for item in self.implementations.items()] if exact else self.voters
        parts = self.harness.run_with_oom_retry(
            len(pixels), lambda start, stop: self._query_voters(voters, pixels[start:stop])
        )
        return torch.cat(list(parts), 1)

    def query_originals(self, pixels: Tensor) -> Tensor:
        """Like `__call__`, but reuse the query that determined the number of classes."""
        first, self._first_query = self._first_query, None
        if first is None or not torch.equal(first[0], pixels[:1]):
            return self(pixels)
        return torch.cat([first[1], self(pixels[1:])], 1) if len(pixels) > 1 else first[1]

    def check_batch(self, batch: Batch) -> None:
        oracles.Labels().check(batch, torch.empty(1, self.classes))

    def compute_log_probabilities(self, outputs: Sequence[Tensor]) -> Tensor:
        """Convert each model's scores or probabilities to log-probabilities.

        A model's first batch decides which of the two it returns. A later negative value overrides
        that, since a few scores can sum to 1 by chance.
        """
        for name, scores in zip(self.implementations, outputs, strict=True):
            if scores.ndim != 2 or scores.shape[1] < 2 or scores.shape != outputs[0].shape:
                raise InputError(
                    f"{name} must give a probability or score for each of the same two or more "
                    f"classes, but gives shape {tuple(scores.shape[1:])} per input"
                )
        self._returns_probabilities = [
            is_probability and not (scores < 0).any()
            for scores, is_probability in zip(
                outputs, self._returns_probabilities or map(are_probabilities, outputs), strict=True
            )
        ]
        logits = [
            scores.double().clamp(min=1e-300).log() if probabilities else scores.double()
            for scores, probabilities in zip(outputs, self._returns_probabilities, strict=True)
        ]
        return torch.stack(logits).log_softmax(2)

    def _query_voters(self, voters: list[Voter], pixels: Tensor) -> Tensor:
        inputs, outputs = convert_to_inputs(pixels, self.harness.normalization), []
        for voter in voters:
            vote = voter(inputs)
            if vote.outputs is None or vote.error:
                raise ModelError(f"{voter.name} raised {vote.error}")
            outputs.append(require_tensor(vote.outputs))
        return self.compute_log_probabilities(outputs)

    def _query_first_input(self) -> None:
        first = require_tensor(self.harness.source.get_examples())[:1].to(self.harness.device)
        pixels = convert_to_pixels(first, self.harness.normalization)
        self._first_query = pixels, self(pixels)
        self.classes = self._first_query[1].shape[2]


def is_traceable(model: object) -> bool:
    """Whether `model` is a module whose layers can be observed, unlike TorchScript."""
    return isinstance(model, nn.Module) and not any(
        isinstance(module, torch.jit.ScriptModule) for module in model.modules()
    )


@contextlib.contextmanager
def open_subject(
    model: Implementation, data: Any, against: Against | None, options: Options
) -> Iterator[Subject]:
    if not callable(model):
        raise InputError(f"model must be a module or a function, got {type(model).__name__}")
    if options.get("precision") and not is_traceable(model):
        raise InputError("precision needs a module, not a function")
    others = _resolve_other_models(model, against, options.get("reference"))
    # Every call of a function counts as a query, so the harness traces an identity instead.
    traced: Any = model if is_traceable(model) else nn.Identity()
    options = disable_oracles(options | {"reference": None})
    inputs = data[0] if isinstance(data, tuple | list) and data else data
    if not is_traceable(model) and isinstance(inputs, Tensor) and options.get("device") is None:
        options["device"] = inputs.device
    with open_harness(traced, data, options) as harness, contextlib.ExitStack() as stack:
        examples = get_example_inputs(harness)
        if is_traceable(model):
            harness.require_classes("test generation")
        implementations, versions = {MODEL: harness.model if is_traceable(model) else model}, {}
        for name, other in others.items():
            if isinstance(other, str):
                other = versions[name] = _create_version(harness, other)
            implementations[name] = other
        voters = [Voter(*item) for item in implementations.items()]
        for voter in voters:
            fusable = voter.name == MODEL and not harness.settings.exact
            device = harness.device if options.get("device") else None
            stack.enter_context(voter.open(examples if fusable else None, device))
        harness.notes["runner"] = "fused" if voters[0].is_fused else "the model as it is"
        subject = Subject(harness, examples, implementations, versions, voters)
        subject._query_first_input()
        if harness.source.labelled:
            harness.notes |= harness.source.map_labels(subject.classes)
        yield subject


def _resolve_other_models(
    model: Implementation, against: Against | None, reference: nn.Module | None
) -> dict[str, str | Implementation]:
    others: dict[str, str | Implementation] = {} if reference is None else {"reference": reference}
    if isinstance(against, Mapping):
        others |= against
    elif against is not None:
        listed: list[Any] = list(against) if isinstance(against, list | tuple) else [against]
        others |= {name: name for name in listed if isinstance(name, str)}
        others |= name_implementations([other for other in listed if not isinstance(other, str)])
    for name, other in others.items():
        if isinstance(other, str) and other not in VERSIONS:
            raise make_unknown_name_error("version", other, VERSIONS)
        if isinstance(other, str) and not is_traceable(model):
            raise InputError(f"only a module has an {other} version: pass your own as a function")
        if not (isinstance(other, str) or callable(other)):
            raise InputError(f"{name} must be a model or a function, got {type(other).__name__}")
        if other is model or name == MODEL:
            raise InputError("against must not contain the model under test")
    return others


def _create_version(harness: Harness, precision: str) -> nn.Module:
    examples = get_example_inputs(harness)
    batches = (
        harness.source.sample(_CALIBRATION_COUNT, harness.check) if precision == "int8" else []
    )
    parts = [require_tensor(batch.decode_pixels().inputs).to(examples) for batch in batches]
    calibration = torch.cat([examples, *(p for p in parts if p.shape[1:] == examples.shape[1:])])
    return version(harness.model, precision, calibration)
