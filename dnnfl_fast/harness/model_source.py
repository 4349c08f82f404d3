"""Opening data for a model, with guessed preprocessing and class order checked against labels."""

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dnnfl_fast import models, tasks
from dnnfl_fast.data import ArrayFile, ImageFolder, Normalization, Recipe, Source, open_source
from dnnfl_fast.data.opening import wrap_path
from dnnfl_fast.errors import InputError, ModelError
from dnnfl_fast.graph.calling import flatten_outputs, get_main_output
from dnnfl_fast.harness import input_search
from dnnfl_fast.harness.labeled_sample import LabeledSample, replace_recipe, run_model
from dnnfl_fast.harness.settings import Options, choose_device
from dnnfl_fast.importers import ImportedModel
from dnnfl_fast.models.class_names import get_class_names
from dnnfl_fast.models.tokenization import bind_tokenizer
from dnnfl_fast.trees import count_row_elements, move_tensors

_MIN_LARGE_MODEL_WEIGHTS = 5_000_000
_DESCRIPTION_NAMES = frozenset({"recipe", "tokenizer", "config"})


class ModelSource(NamedTuple):
    source: Source
    classes: list[str] | None
    """The class order, if one other than the default was inferred."""
    notes: dict[str, str]


def open_model_source(
    model: nn.Module,
    data: Any,
    options: Options,
    device: torch.device | None = None,
    *,
    infer: bool = True,
) -> ModelSource:
    """Open `data` for `model`, and infer from the labels whatever would otherwise be a guess.

    Args:
        model: An unwrapped model. `nn.Identity` stands for one that must not be run.
        data: Any kind of data.
        options: The run's options. A `reference` is run instead of `model`, which may be faulty.
        device: The device of the run, which determines the default number of workers.
        infer: Whether the model may be run; if false, every guess is kept.

    Raises:
        InputError: If the labels contradict a guess, and do not determine its replacement.
    """
    normalize, reference = options.get("normalize"), options.get("reference")
    reference = None if reference is None else models.unwrap_model(reference)
    # An exported graph records no preprocessing, tokenizer or class names, but its source does.
    is_bare = isinstance(model, ImportedModel) and _DESCRIPTION_NAMES.isdisjoint(vars(model))
    described = reference if is_bare and reference is not None else model

    def open_data(data: Any, normalization: Normalization | None) -> Source:
        recipe_for = partial(models.choose_recipe, described)
        source = open_source(data, recipe_for, normalization, options.get("workers"), device)
        source.model_class_names = get_class_names(described)
        return source

    data = bind_tokenizer(described, wrap_path(data))
    source = open_data(data, None if normalize is None else Normalization.of(normalize))
    is_file = isinstance(data, ImageFolder | ArrayFile)
    if not infer or not is_file or source.input_name or isinstance(model, nn.Identity):
        return ModelSource(source, None, dict(source.notes))
    if not _list_guessed_options(source.recipe) and (
        not source.labelled or data.classes is not None
    ):
        return ModelSource(source, None, {})
    classifier = model if reference is None else reference
    with models.borrowed(classifier, choose_device(classifier, options.get("device"))):
        recipe, classes, notes = _infer_settings(classifier, source, options.get("task"))
    if recipe != source.recipe or classes:
        source = open_data(replace(data, recipe=recipe, classes=classes or data.classes), None)
    return ModelSource(source, classes, notes)


def _infer_settings(
    model: nn.Module, source: Source, task: str | tasks.Task | None
) -> tuple[Recipe | None, list[str] | None, dict[str, str]]:
    """Return the recipe, the class order if it is not the default, and the report's notes."""
    if not isinstance(source.get_examples(), Tensor):
        return source.recipe, None, {}
    recipe, class_count = _find_runnable_recipe(model, source, task)
    notes = {}
    if recipe and recipe != source.recipe:
        notes["inferred size"] = f"{recipe.crop}; the model cannot run on the guessed size"
    guessed_options = _list_guessed_options(recipe)
    if not class_count:
        if guessed_options:
            notes["unverified"] = (
                f"only a classifier's labels can confirm the guess; set {guessed_options} if it "
                "is wrong"
            )
        return recipe, None, notes
    class_lists = source.get_candidate_class_lists(class_count) if source.labelled else []
    if not guessed_options and not class_lists:
        return recipe, None, notes
    if (labeled_source := _copy_with_labels(source, recipe, class_count)) is None:
        if guessed_options:
            notes["unverified"] = (
                f"no labels confirm the guess; set {guessed_options} if it is wrong"
            )
        return recipe, None, notes

    weight_count = sum(t.numel() for t in model.state_dict().values() if torch.is_tensor(t))
    is_large = weight_count >= _MIN_LARGE_MODEL_WEIGHTS
    selected, evidence = input_search.search_candidates(
        LabeledSample(model, labeled_source, class_count, class_lists),
        recipe,
        input_search.LARGE_MODEL_BUDGET if is_large else input_search.SMALL_MODEL_BUDGET,
    )
    for item in evidence:
        if item.is_ambiguous:
            raise InputError(_format_ambiguity(item, recipe, class_lists))
        notes[f"{'inferred' if item.is_adopted else 'uncertain'} {item.setting}"] = (
            _format_evidence(item, class_lists)
        )
    recipe = selected.recipe
    settings = [name for name in ("size", "normalization") if f"inferred {name}" in notes]
    if recipe and settings:
        recipe = replace(recipe, source=f"{recipe.source}, with {' and '.join(settings)} inferred")
    return recipe, class_lists[selected.class_order] if selected.class_order else None, notes


def _find_runnable_recipe(
    model: nn.Module, source: Source, task: str | tasks.Task | None
) -> tuple[Recipe | None, int]:
    """Return the source's recipe, or another size if the model rejects it, and the class count.

    The class count is 0 unless the task is classification.

    Raises:
        ModelError: If no common size runs, or there are no class labels to compare sizes with.
    """

    def count_classes(recipe: Recipe | None) -> int:
        example = replace_recipe(source, recipe).get_examples()[:1]
        # Two rows, since a bare `squeeze()` in the model would drop a batch dimension of 1.
        inputs = torch.cat([example, example])
        output = run_model(model, inputs)
        with contextlib.suppress(InputError):  # The harness reports it, if it matters.
            tree = flatten_outputs(output, len(inputs))
            outputs = tree if len(tree.tensors) > 1 else get_main_output(output)
            inputs = move_tensors(inputs, *models.get_device_and_dtype(model))
            labels = source.get_example_labels()
            resolved, _ = tasks.resolve_task(task, model, inputs, outputs, labels)
            has_class_labels = labels is None or count_row_elements(labels) == 1
            if isinstance(resolved, tasks.Classification) and has_class_labels:
                scores = get_main_output(output)
                return scores.shape[1] if scores.ndim == 2 else 0
        return 0

    recipe = source.recipe
    try:
        return recipe, count_classes(recipe)
    except ModelError as error:
        if not recipe or not recipe.is_size_guessed:
            raise
        for side in input_search.COMMON_SIDES if source.labelled else ():
            resized = input_search.resize_to_square(recipe, side)
            with contextlib.suppress(ModelError):
                if class_count := count_classes(resized):
                    return resized, class_count
                break
        raise ModelError(f"{error}; the image size is a guess: set it with --resize") from error


def _copy_with_labels(source: Source, recipe: Recipe | None, class_count: int) -> Source | None:
    """Return None if `source` has no labels for `class_count` classes; an oracle reports why."""
    if not source.labelled:
        return None
    source = replace_recipe(source, recipe)
    try:
        source.map_labels(class_count)
    except InputError:
        return None
    return source


def _list_guessed_options(recipe: Recipe | None) -> str:
    size = ["--resize"] if recipe and recipe.is_size_guessed else []
    normalization = ["--mean", "--std"] if recipe and recipe.is_normalization_guessed else []
    return ", ".join(size + normalization)


def _format_evidence(evidence: input_search.Evidence, class_lists: list[list[str]]) -> str:
    counts, option = _describe_evidence(evidence, class_lists)
    advice = "override it" if evidence.is_adopted else "the guess is kept; change it"
    return f"{counts}; {advice} with {option}"


def _format_ambiguity(
    evidence: input_search.Evidence, guess: Recipe | None, class_lists: list[list[str]]
) -> str:
    counts, option = _describe_evidence(evidence, class_lists)
    guessed_value = guess.describe_steps() if guess and option != "--classes" else "numeric order"
    fault = "a fault in the model"
    if evidence.is_like_rescaling:
        fault = "a wrong scale of the first layer's weights"
    return (
        f"the {evidence.setting} is a guess ({guessed_value}) that the labels contradict: "
        f"{counts}. That could also come from {fault}, so set {option} as in training (in Python, "
        "pass ImageFolder or ArrayFile a recipe or classes)"
    )


def _describe_evidence(
    evidence: input_search.Evidence, class_lists: list[list[str]]
) -> tuple[str, str]:
    """Return the candidate's value with the failure counts, and the option that sets it."""
    recipe = evidence.candidate.recipe
    if evidence.setting == "class order" or recipe is None:
        names = class_lists[evidence.candidate.class_order]
        value, option = ", ".join(names[:4] + ["..."] * (len(names) > 4)), "--classes"
    elif evidence.setting == "size":
        value, option = str(recipe.crop or recipe.size), "--resize"
    else:
        value, option = f"mean {recipe.mean}, std {recipe.std}", "--mean and --std"
    return (
        f"with {value}, {evidence.failure_count} of {evidence.row_count} sampled inputs fail, "
        f"against {evidence.guess_failure_count} with the guess"
    ), option
