"""Build a model from its name, or from a factory in a Python file."""

import contextlib
import functools
import importlib.util
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.files import PathLike
from dnnfl_fast.importers import is_model_file, load_model_file
from dnnfl_fast.models import preprocessing
from dnnfl_fast.models.checkpoint_formats import read_checkpoint
from dnnfl_fast.models.checkpoints import (
    SavedWeights,
    infer_class_count,
    load_weights,
    read_weights,
)
from dnnfl_fast.models.processors import infer_recipe

BUILTIN_NAMES = ("resnet50", "vgg16", "inception_v3")
_LIBRARIES = ("timm", "torchvision", "transformers")
_CLASSIFIER_KEY = re.compile(r"(^|\.)(classifier|score|classification_head|logits_proj)\.")
# The names of VGG16's dense layers, from timm's to torchvision's.
_VGG_HEAD_NAMES = {
    "pre_logits.fc1": "classifier.0",
    "pre_logits.fc2": "classifier.3",
    "head.fc": "classifier.6",
}
_AUXILIARY_HEADS = {"inception_v3": ["AuxLogits.fc"], "googlenet": ["aux1.fc2", "aux2.fc2"]}
_RANDOM_INITIALIZERS = frozenset({"uniform_", "normal_", "kaiming_uniform_", "erfinv_"})
_SIBLING_MODULE_DIRECTORIES: dict[str, Path] = {}
"""The directory of each module that a model file imported from its own directory."""


def load_model(
    name: str, weights: PathLike | None = None, *, allow_pickle: bool = False
) -> nn.Module:
    """Build resnet50, vgg16, inception_v3, LIBRARY:NAME or FILE.py:FACTORY, in eval mode.

    Args:
        name: The architecture, or an .onnx or .pt2 file. LIBRARY is timm, torchvision or
            transformers.
        weights: A checkpoint, to which a named model's head is sized. By default a named model
            gets its published weights.
        allow_pickle: Whether a checkpoint may run code, and `name` may be a pickled model.

    Returns:
        The model. Its `weights_origin` describes the loaded weights, and its `recipe`, if it has
        one, the preprocessing of images.
    """
    name = os.fspath(name)
    library, _, member = name.rpartition(":")
    saved = None if weights is None else read_weights(weights, allow_pickle)
    model: Any
    if library.endswith(".py"):
        model = _build_from_file(Path(library), member)
    elif library not in _LIBRARIES and is_model_file(name):
        model = load_model_file(Path(name), allow_pickle)
    elif library in _LIBRARIES or name in BUILTIN_NAMES:
        if library == "transformers":
            model = _load_transformers_model(member, saved, weights)
        else:
            load = _load_timm_model if library == "timm" else _load_torchvision_model
            model = load(member, saved)
        if saved and hasattr(model, "recipe"):
            source = f"a guess: {model.recipe.source}"
            model.recipe = replace(model.recipe.mark_guessed(), source=source)
    elif name.endswith(".py"):
        raise InputError(f"name the function or class that builds the model: {name}:FACTORY")
    elif Path(name).is_file():
        model = _load_pickled_model(name, allow_pickle)
    elif name.isidentifier() and name.lower() not in BUILTIN_NAMES:
        raise InputError(
            f"unknown model {name!r}: any but {', '.join(BUILTIN_NAMES)} needs its library, "
            f"as in timm:{name} or torchvision:{name}"
        )
    else:
        forms = [*(f"{library}:NAME" for library in _LIBRARIES), "FILE.py:FACTORY"]
        raise make_unknown_name_error("model", name, [*BUILTIN_NAMES, *forms])
    if saved and weights:
        model.weights_origin = load_weights(model, saved, weights)
    else:
        model.weights_origin = f"those of {name}"
    return model.eval()  # type: ignore[no-any-return]


def _load_pickled_model(path: str, allow_pickle: bool) -> nn.Module:
    content = read_checkpoint(path, allow_pickle)
    model = content.get("model") if isinstance(content, dict) else content
    if not isinstance(model, nn.Module):
        raise InputError(f"{path} holds no model: name the architecture, and add --weights {path}")
    return model


def _build_from_file(path: Path, factory: str) -> nn.Module:
    spec = importlib.util.spec_from_file_location(f"dnnfl_model_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"no such model file: {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with _import_from_directory(path.resolve().parent):
            spec.loader.exec_module(module)
            model = getattr(module, factory)()
    except (Exception, SystemExit) as error:
        raise InputError(f"{path}:{factory} failed: {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{path}:{factory} must return a module, got {type(model).__name__}")
    return model


@contextlib.contextmanager
def _import_from_directory(directory: Path) -> Iterator[None]:
    """Import from `directory`, evicting same-named modules of other model files from the cache."""
    local_names = {entry.stem for entry in directory.iterdir()}
    for name, origin in list(_SIBLING_MODULE_DIRECTORIES.items()):
        if origin != directory and name.partition(".")[0] in local_names:
            sys.modules.pop(name, None)
            del _SIBLING_MODULE_DIRECTORIES[name]
    sys.path.insert(0, str(directory))
    previous_modules = set(sys.modules)
    yield
    for name in sys.modules.keys() - previous_modules:
        if (package := name.partition(".")[0]) in local_names:
            module = sys.modules[name]
            paths = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
            if any(str(path).startswith(str(directory / package)) for path in paths):
                _SIBLING_MODULE_DIRECTORIES[name] = directory


class _SkipInitialization(TorchFunctionMode):
    """Replaces random initialization, which is slower than loading the weights, with zeros."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if (
            isinstance(target, nn.Parameter)
            and getattr(func, "__name__", "") in _RANDOM_INITIALIZERS
        ):
            target.detach().zero_()
            return target
        return func(*args, **kwargs)


def _build_for_weights(
    build: Callable[..., nn.Module], saved: SavedWeights, class_count: int | None = None
) -> nn.Module:
    """Call `build` with the class count of `saved`. `class_count` is as in `infer_class_count`."""
    # Identifying the head among the saved weights requires a built model.
    with _SkipInitialization():
        model = build()
        saved_count = infer_class_count(model, saved, class_count)
        return model if saved_count is None else build(num_classes=saved_count)


def _load_timm_model(name: str, saved: SavedWeights | None) -> nn.Module:
    import timm

    if not timm.is_model(name):
        raise make_unknown_name_error("timm model", name, timm.list_models())
    build = functools.partial(timm.create_model, name, pretrained=saved is None)
    with _wrap_load_errors(f"timm:{name}"), _SkipInitialization():
        model: Any = _build_for_weights(build, saved) if saved else build()
    if recipe := preprocessing.get_timm_recipe(model):
        model.recipe = recipe
    return model  # type: ignore[no-any-return]


def _load_torchvision_model(name: str, saved: SavedWeights | None) -> nn.Module:
    from torchvision import models

    dense_names = [*models.list_models(models.segmentation), *models.list_models(models.detection)]
    if name not in (model_names := [*models.list_models(models), *dense_names]):
        raise make_unknown_name_error("torchvision model", name, model_names)
    published = next(iter(models.get_model_weights(name)))
    if name in dense_names:
        return _load_torchvision_dense_model(name, saved, published)
    options: dict[str, Any] = {}
    if name in _AUXILIARY_HEADS:
        # As torchvision builds these for their ImageNet weights, and so for fine-tuning.
        auxiliary = bool(saved and any("aux" in key.lower() for key in saved.state))
        options = {"transform_input": True, "aux_logits": auxiliary, "init_weights": False}
    model: Any
    if saved:
        model = _build_for_weights(functools.partial(models.get_model, name, **options), saved)
        # Fine-tuning often replaces the main head alone.
        for head in _AUXILIARY_HEADS.get(name, ()):
            for key, weight in saved.state.items():
                if key.endswith(f"{head}.weight"):
                    width = model.get_submodule(head).in_features
                    model.set_submodule(head, nn.Linear(width, len(weight)))
    elif name in BUILTIN_NAMES:
        with torch.device("meta"):
            model = models.get_model(name, **options)
        model.load_state_dict(_load_hub_weights(name), assign=True)
    else:
        with _wrap_load_errors(f"torchvision:{name}"), _SkipInitialization():
            model = models.get_model(name, weights=published)
    model.recipe = recipe = preprocessing.get_torchvision_recipe(published)
    if options:
        scaling = "and the model rescales its inputs, as with transform_input=True"
        model.recipe = replace(recipe, source=f"{recipe.source}, {scaling}")
    return model  # type: ignore[no-any-return]


def _load_torchvision_dense_model(
    name: str, saved: SavedWeights | None, published: Any
) -> nn.Module:
    """Build a segmentation or detection model. `published` is its first member of a weight enum."""
    from torchvision import models

    class_names = published.meta["categories"]
    model: Any
    with _wrap_load_errors(f"torchvision:{name}"), _SkipInitialization():
        if saved:
            has_auxiliary_head = any("aux_classifier." in key for key in saved.state)
            options = {"aux_loss": True} if has_auxiliary_head else {}
            build = functools.partial(models.get_model, name, weights_backbone=None, **options)
            model = _build_for_weights(build, saved, len(class_names))
        else:
            model = models.get_model(name, weights=published)
    if name in models.list_models(models.segmentation):
        model.recipe = preprocessing.get_torchvision_recipe(published)
    elif not saved:
        model.published_class_names = class_names
    return model  # type: ignore[no-any-return]


def _find_transformers_class(
    config: Any, saved: SavedWeights | None, weights: PathLike | None
) -> Any:
    """Return the class that wrote the checkpoint, or None for a classifier's auto class."""
    import transformers

    names, is_saved_class = config.architectures, saved is None
    if weights and (path := Path(weights) / "config.json").is_file():
        names, is_saved_class = json.loads(path.read_bytes()).get("architectures"), True
    class_name = names[0] if names else ""
    if class_name.endswith(("ForImageClassification", "ForSequenceClassification")):
        return None
    # The name of a pretrained backbone, with the weights of a classifier fine-tuned from it.
    has_own_head = re.search("Segmentation|Detection|Classification", class_name)
    if saved and not is_saved_class and not has_own_head:  # noqa: SIM102
        if any(map(_CLASSIFIER_KEY.search, saved.state)):
            return None
    return getattr(transformers, class_name, None) if class_name else None


def _load_transformers_model(
    name: str, saved: SavedWeights | None, weights: PathLike | None
) -> nn.Module:
    with _wrap_load_errors(f"transformers:{name}"):
        import transformers

        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if getattr(config, "use_cache", False):
            config.use_cache = False
        own_class = _find_transformers_class(config, saved, weights)
        model_class: Any = own_class or (
            transformers.AutoModelForImageClassification
            if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
            else transformers.AutoModelForSequenceClassification
        )

        def build(num_classes: int = config.num_labels) -> Any:
            config.num_labels = num_classes
            return own_class._from_config(config) if own_class else model_class.from_config(config)

        model: Any
        if saved:
            model = _build_for_weights(build, saved, config.num_labels if own_class else None)
        else:
            model, info = model_class.from_pretrained(name, config=config, output_loading_info=True)
            missing_keys = info["missing_keys"]
            if missing_keys and all(key.startswith("pooler.") for key in missing_keys):
                model.pooler = None  # A backbone that was published without one.
            elif missing_keys:
                raise InputError(
                    f"it is not a trained {type(model).__name__}: weight {min(missing_keys)} is "
                    "missing"
                )
        if weights and (Path(weights) / "tokenizer_config.json").is_file():
            model.config.name_or_path = os.fspath(weights)
        if model.main_input_name == "pixel_values":
            processor = transformers.AutoImageProcessor.from_pretrained(
                name, trust_remote_code=False
            )
            try:
                model.recipe = infer_recipe(processor, getattr(config, "num_channels", 3))
            except InputError as error:
                # The model still accepts tensors that the caller has preprocessed.
                model.recipe_error = str(error)
    return model  # type: ignore[no-any-return]


@contextlib.contextmanager
def _wrap_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # HTTP clients, and so their errors, change between releases.
        raise InputError(f"cannot load {name}: {error}") from error


def _load_hub_weights(name: str) -> dict[str, torch.Tensor]:
    import huggingface_hub

    location = f"timm/{name}.tv_in1k", "model.safetensors"
    path = huggingface_hub.try_to_load_from_cache(*location)
    if not isinstance(path, str):
        with _wrap_load_errors(location[0]):
            path = huggingface_hub.hf_hub_download(*location)
    weights = {}
    for key, value in read_weights(path).state.items():
        layer, _, kind = key.rpartition(".")
        dense = layer in _VGG_HEAD_NAMES and value.ndim == 4
        weights[f"{_VGG_HEAD_NAMES.get(layer, layer)}.{kind}"] = (
            value.flatten(1) if dense else value
        )
    return weights
