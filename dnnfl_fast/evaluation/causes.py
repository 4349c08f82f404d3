"""Faults that arise in conversion, compression and deployment, as benchmark cases."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from dnnfl_fast import models
from dnnfl_fast.errors import is_out_of_memory, make_unknown_name_error, require_count
from dnnfl_fast.evaluation.cases import Case
from dnnfl_fast.evaluation.damage import CAUSES, Cause, DamageTarget
from dnnfl_fast.graph.calling import get_main_output
from dnnfl_fast.graph.units import UnitGroup, units_of
from dnnfl_fast.mutation.tracing import borrow_and_trace, move_to_model
from dnnfl_fast.runtime import copy_model

REESTIMATED = "re-estimated"
"""The `operator` of a mutant whose batch normalization statistics were re-estimated."""
_MAX_ATTEMPTS_PER_CASE = 8
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


def sample_real_causes(
    model: nn.Module,
    inputs: Tensor,
    cases_per_cause: int = 3,
    seed: int = 0,
    causes: Sequence[str] | None = None,
    min_change: float = 0.03,
) -> list[Case]:
    """Draw cases of each cause at random, each in a different layer or in all of them.

    Args:
        model: The original model.
        inputs: The inputs on which a case's effect is measured, at one forward pass per candidate.
        cases_per_cause: The maximum number of cases per cause. Up to eight layers are tried for
            each.
        seed: Seeds the choice of layers and the damage.
        causes: Names in `CAUSES`; all by default.
        min_change: A case is kept if the model still runs and at least this fraction of its
            predictions changes.

    Returns:
        The cases, grouped by cause.
    """
    require_count("cases_per_cause", cases_per_cause)
    require_count("seed", seed, least=0)
    for name in set(causes or ()) - CAUSES.keys():
        raise make_unknown_name_error("cause", name, CAUSES)
    layers = list_layers(model, inputs)
    original = _predict_classes(model, inputs)
    cases: list[Case] = []
    for name in causes or CAUSES:
        drawn = draw_cases(name, model, layers, inputs, seed)
        candidates = itertools.islice(drawn, _MAX_ATTEMPTS_PER_CASE * cases_per_cause)
        harmful = (
            case
            for case in candidates
            if _compute_change_rate(case, model, inputs, original) >= min_change
        )
        cases += itertools.islice(harmful, cases_per_cause)
    return cases


def reestimate_statistics(model: nn.Module, inputs: Tensor) -> nn.Module:
    """Return a copy of `model` with batch normalization statistics estimated on `inputs`."""
    model = copy_model(model).eval()
    norms = _find_batch_norms(model)
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.reset_running_stats()
        norm.train().momentum = None
    batch_count = -(-len(inputs) // 128)
    with torch.no_grad():
        # Strided batches, because `inputs` are often sorted by class.
        for start in range(batch_count):
            model(move_to_model(model, inputs[start::batch_count]).clone())
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
    return model.eval()


def reestimate_cases(
    model: nn.Module, cases: Iterable[Case], inputs: Tensor, min_change: float = 0.03
) -> Iterator[Case]:
    """Yield `cases` with batch normalization statistics re-estimated after the damage.

    Re-estimation hides the drift of the statistics. It also cancels some faults, such as a scaled
    filter: cases that then change less than `min_change` of the predictions are dropped. A model
    without batch normalization yields no cases.
    """
    if not _find_batch_norms(model):
        return iter(())
    original_predictions = _predict_classes(reestimate_statistics(model, inputs), inputs)

    def create_case(case: Case) -> Case:
        return Case(
            f"{case.name}, re-estimated",
            lambda original: reestimate_statistics(case.build(original), inputs),
            case.locations,
            REESTIMATED,
        )

    return (
        c
        for c in map(create_case, cases)
        if _compute_change_rate(c, model, inputs, original_predictions) >= min_change
    )


def _find_batch_norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    return [
        module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)
    ]


def list_layers(model: nn.Module, inputs: Tensor) -> list[UnitGroup]:
    """Return the convolutions and dense layers of `model`, in execution order."""
    with borrow_and_trace(model, inputs) as (borrowed, trace, _):
        return list(units_of(borrowed, trace).values())


def draw_cases(
    name: str, model: nn.Module, layers: list[UnitGroup], inputs: Tensor, seed: int
) -> Iterator[Case]:
    """Yield a case of the cause `name` for each eligible one of `layers`, harmful or not."""
    cause, inputs, rng = CAUSES[name], inputs[:2], random.Random(f"{name} {seed}")
    indices = [i for i in range(len(layers)) if _is_eligible(cause.requirement, model, layers, i)]
    if cause.scope == "model":
        selections = [indices] if indices else []
    else:
        selections = [[index] for index in rng.sample(indices, len(indices))]
    for selection in selections:
        channel, damage_seed = rng.randrange(layers[selection[0]].channels), rng.getrandbits(32)
        unit = (channel,) if cause.scope == "channel" else ()
        locations = [(layers[index].name, unit) for index in selection]
        title = (
            name if cause.scope == "model" else " ".join(map(str, [name, locations[0][0], *unit]))
        )
        build = partial(
            _build_damaged_model, cause, layers, selection, channel, inputs, damage_seed
        )
        verdict = "localized" if cause.verdict == "inputs" and selection != [0] else cause.verdict
        yield Case(title, build, locations, name, verdict, cause.preprocess)


def _is_eligible(requirement: str, model: nn.Module, layers: list[UnitGroup], index: int) -> bool:
    layer, previous = layers[index], layers[index - 1]
    if layer.keys["weight"] != f"{layer.name}.weight":
        return False
    module, shape = model.get_submodule(layer.name), layer.tensors["weight"].shape
    is_last = index == len(layers) - 1
    return {
        "any": True,
        "norm": layer.norm is not None,
        "affine": {"scale", "shift"} <= layer.keys.keys(),
        "offset": ("shift" if layer.norm else "bias") in layer.keys and not is_last,
        "kernel": isinstance(module, _CONVOLUTIONS) and max(shape[2:]) > 1,
        "square": shape[-1] == shape[-2] > 1,
        "flattened": index > 0
        and (previous.kind, layer.kind) == ("convolution", "dense")
        and shape[1] in range(2 * previous.channels, shape[1] + 1, previous.channels),
        "hidden": index > 0,
        "first": index == 0 and layer.kind == "convolution",
        "rgb": index == 0 and len(shape) == 4 and shape[1] == 3,
        "last": is_last,
    }[requirement]


def _build_damaged_model(
    cause: Cause,
    layers: list[UnitGroup],
    selection: list[int],
    channel: int,
    inputs: Tensor,
    seed: int,
    model: nn.Module,
) -> nn.Module:
    model = copy_model(model).eval()
    inputs = move_to_model(model, inputs)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for index in selection:
            layer, previous_channels = layers[index], layers[index - 1].channels if index else 0
            cause.damage(
                DamageTarget(model, layer.name, layer.norm, channel, inputs, previous_channels)
            )
    return model


def _compute_change_rate(case: Case, model: nn.Module, inputs: Tensor, original: Tensor) -> float:
    """Return the fraction of the `original` classes that `case` changes; -1 if it cannot run."""
    damaged, inputs = case.build(model), case.preprocess(inputs) if case.preprocess else inputs
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return float((_predict_classes(damaged, inputs) != original).float().mean())
    except RuntimeError as error:  # A changed stride often causes a shape mismatch downstream.
        if is_out_of_memory(error):
            raise
        return -1


def _predict_classes(model: nn.Module, inputs: Tensor) -> Tensor:
    with models.borrowed(model):
        batches = (move_to_model(model, batch).clone() for batch in inputs.split(64))
        return torch.cat([get_main_output(model(batch)).argmax(1) for batch in batches])
