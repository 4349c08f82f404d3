"""Faults of a whole training run, checkpoint or input pipeline, and their expected verdicts."""

import copy
import dataclasses
import re
from collections.abc import Iterable
from functools import partial

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import prune

from benchmarks.diagnosis.held_out_models import get_training_setup, list_weighted_layers
from benchmarks.diagnosis.subjects import Subject
from benchmarks.diagnosis.trained import load_trained_model
from dnnfl_fast import Localization
from dnnfl_fast.evaluation import Case, causes


def _create_case(title: str, model: nn.Module, layer_names: Iterable[str]) -> Case:
    return Case(title, lambda _: copy.deepcopy(model).eval(), [(name, ()) for name in layer_names])


def _list_normalized_layers(subject: Subject) -> list[str]:
    return [layer.name for layer in causes.list_layers(subject.model, subject.inputs) if layer.norm]


def _train_variant(name: str, title: str, seed: int, **changes: object) -> nn.Module:
    """Train the model `name` with `changes` to its recipe. `title` keys the cache."""
    build, recipe = get_training_setup(name)
    return load_trained_model(
        f"{name} {title}", seed, build, dataclasses.replace(recipe, **changes)
    )


def train_with_slow_momentum(momentum: float, name: str, subject: Subject, seed: int) -> Case:
    """The weights equal the healthy model's, since training does not read running statistics."""
    build, recipe = get_training_setup(name)

    def build_with_momentum() -> nn.Module:
        model = build()
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.momentum = momentum
        return model

    title = f"momentum {momentum}"
    model = load_trained_model(f"{name} {title}", seed, build_with_momentum, recipe)
    return _create_case(title, model, _list_normalized_layers(subject))


def train_with_high_rate(learning_rate: float, name: str, subject: Subject, seed: int) -> Case:
    """The faulty layers are those in which at least 90% of the ReLU units are never active."""
    title, dead_layers = f"learning rate {learning_rate}", []
    model = _train_variant(name, title, seed, learning_rate=learning_rate)

    def record_dead_layer(layer_name: str, _: nn.Module, __: object, outputs: Tensor) -> None:
        if (outputs.transpose(0, 1).flatten(1).amax(1) <= 0).float().mean() >= 0.9:
            dead_layers.append(layer_name)

    hooked = copy.deepcopy(model)
    for layer_name, layer in list(list_weighted_layers(hooked).items())[:-1]:
        layer.register_forward_hook(partial(record_dead_layer, layer_name))
    with torch.no_grad():
        hooked(subject.inputs)
    if not dead_layers:
        raise ValueError(f"learning_rate={learning_rate} leaves no dead layer in {name}")
    return _create_case(title, model, dead_layers)


def train_with_averaging(decay: float, name: str, subject: Subject, seed: int) -> Case:
    """Keep an exponential moving average of the parameters, in a copy with the initial buffers."""
    average: list[Tensor] = []

    def update_average(model: nn.Module, progress: float) -> None:
        if not average:
            average.extend(parameter.clone() for parameter in model.parameters())
        for mean, parameter in zip(average, model.parameters(), strict=True):
            mean.lerp_(parameter, 1 - decay)
            if progress == 1:
                parameter.copy_(mean)

    title = f"average {decay}"
    model = _train_variant(name, title, seed, after_step=update_average)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.reset_running_stats()
    return _create_case(title, model, _list_normalized_layers(subject))


def train_without_class(class_index: int, name: str, subject: Subject, seed: int) -> Case:
    """The loss ignores one class, whose output unit is the fault's location."""
    title, loss = f"ignored class {class_index}", partial(F.cross_entropy, ignore_index=class_index)
    model = _train_variant(name, title, seed, loss=loss)
    output_layer = list(list_weighted_layers(model))[-1]
    return Case(title, lambda _: copy.deepcopy(model), [(output_layer, (class_index,))])


def prune_globally(amount: float, name: str, subject: Subject, seed: int) -> Case:
    """Prune all layers by one threshold. The location is the layer that keeps the least."""
    model = copy.deepcopy(subject.model)
    layers = list_weighted_layers(model)
    weights = [(layer, "weight") for layer in layers.values()]
    prune.global_unstructured(weights, prune.L1Unstructured, amount=amount)
    for layer, parameter_name in weights:
        prune.remove(layer, parameter_name)
    sparsest = min(layers, key=lambda key: float(layers[key].weight.bool().float().mean()))
    return _create_case(f"global pruning {amount}", model, [sparsest])


def skip_loading(name: str, subject: Subject, seed: int) -> Case:
    """The model as its constructor initializes it."""
    torch.manual_seed(seed + 1)
    timm_name, is_pretrained, _ = name.partition("@")
    model = timm.create_model(timm_name) if is_pretrained else get_training_setup(name)[0]()
    return _create_case("no weights loaded", model, list_weighted_layers(model))


def swap_red_and_blue(name: str, subject: Subject, seed: int) -> Case:
    """The images are decoded as BGR, then normalized as RGB."""
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in subject.options["normalize"])

    def preprocess(inputs: Tensor) -> Tensor:
        return ((inputs * std + mean).flip(1) - mean) / std

    locations = [(next(iter(list_weighted_layers(subject.model))), ())]
    return Case("BGR inputs", copy.deepcopy, locations, verdict="inputs", preprocess=preprocess)


def is_unlocalized(result: Localization, case: Case | None) -> bool:
    return result.verdict == "unlocalized"


def is_localized(result: Localization, case: Case) -> bool:
    return result.verdict == "localized" and is_suspected(result, case)


def is_suspected(result: Localization, case: Case) -> bool:
    """Whether a fault is reported, confirmed or not, with a faulty layer as the first suspect."""
    first_layers = [suspect.layer for suspect in result.suspects[:1]]
    is_faulty = any(layer in first_layers for layer, _ in case.locations)
    return result.verdict in ("localized", "anomalous") and is_faulty


def is_unlocalized_or_localized(result: Localization, case: Case) -> bool:
    return is_unlocalized(result, case) or is_localized(result, case)


def is_whole_layer_suspected(result: Localization, case: Case) -> bool:
    is_whole_layer = any(not suspect.index for suspect in result.suspects[:1])
    return result.verdict in ("localized", "anomalous") and is_whole_layer


def is_reported_untrained(result: Localization, case: Case) -> bool:
    is_named = re.search("initial|untrained|loaded", result.summary) is not None
    return result.verdict != "unlocalized" and is_named


def is_blamed_on_inputs(result: Localization, case: Case) -> bool:
    return result.verdict == "inputs"
