"""The same inputs for several implementations, prepared as each one takes them."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dnnfl_fast import models
from dnnfl_fast.data import (
    ArrayFile,
    Batch,
    ImageFolder,
    Recipe,
    Shard,
    Source,
    TextFile,
)
from dnnfl_fast.data.opening import wrap_path
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph.calling import find_first_tensor
from dnnfl_fast.harness import Harness, Options, disable_oracles, open_harness
from dnnfl_fast.harness.model_source import ModelSource, open_model_source
from dnnfl_fast.harness.settings import disable_cudnn_tf32
from dnnfl_fast.models import preprocessing
from dnnfl_fast.models.class_names import get_class_names
from dnnfl_fast.models.tokenization import bind_tokenizer, require_same_tokenizer
from dnnfl_fast.oracles.voters import Implementation
from dnnfl_fast.trees import Tensors, move_tensors


def is_stored(data: Any) -> bool:
    """Whether the data is in files, to which a model's own preprocessing applies."""
    return isinstance(data, str | os.PathLike | ImageFolder | ArrayFile)


class _PassThrough(nn.Identity):
    """Replaces the model in the harness, since an implementation may raise or be untraceable."""

    def __init__(self, recipe: Recipe | None) -> None:
        super().__init__()
        self.recipe = recipe

    def forward(self, *inputs: Any) -> Tensor | None:  # type: ignore[override]
        return find_first_tensor(inputs)


class _SecondaryReader:
    """Reads the images with another recipe, in step with the harness's source."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._rows = self._read_rows()
        self._cache: dict[int, Tensor] = {}

    def _read_rows(self) -> Iterator[tuple[int, Tensor]]:
        for batch in self.source.read_batches(Shard(), 16, lambda batch: None):
            if len(batch) and batch.positions is not None:
                images = batch.decode_pixels().inputs
                assert isinstance(images, Tensor)
                yield from zip(batch.positions.tolist(), images, strict=True)

    def get_rows(self, positions: list[int]) -> Tensor:
        """Rows stay cached until later positions are requested, since a batch may be retried."""
        cache = self._cache = {
            position: row for position, row in self._cache.items() if position >= positions[0]
        }
        while next(reversed(cache), -1) < positions[-1] and (item := next(self._rows, None)):
            cache[item[0]] = item[1]
        for position in positions:
            if position not in cache or cache[position].shape != cache[positions[0]].shape:
                raise InputError(
                    f"{self.source.get_input_name(position)} cannot be prepared for every model: "
                    "give them "
                    "all one size and crop"
                )
        return torch.stack([cache[position] for position in positions])


@dataclass(frozen=True)
class VoterInputReader:
    harness: Harness
    secondary_readers: Mapping[str, _SecondaryReader]
    """By name, for the implementations whose preprocessing is not the harness's."""

    def get_source(self, name: str) -> Source:
        """The data as the implementation `name` takes it."""
        reader = self.secondary_readers.get(name)
        return reader.source if reader else self.harness.source

    def get_examples(self, name: str) -> Tensors:
        return move_tensors(self.get_source(name).get_examples(), self.harness.device)

    def get_inputs(self, name: str, batch: Batch) -> Tensors:
        """The inputs of `batch`, as the implementation `name` takes them."""
        if (reader := self.secondary_readers.get(name)) is None:
            return batch.inputs
        assert batch.positions is not None
        return reader.get_rows(batch.positions.tolist()).to(self.harness.device)

    def require_same_geometry(self, task_name: str) -> None:
        """Masks and boxes are comparable only between images that are resized and cropped alike."""
        recipe = self.harness.source.recipe
        for name, reader in self.secondary_readers.items():
            other = reader.source.recipe
            if recipe and other and (other.size, other.crop) != (recipe.size, recipe.crop):
                raise InputError(
                    f"task {task_name!r} compares positions, but {name} resizes or crops "
                    "differently from the first model: set one size for all with --resize"
                )

    def map_labels(self, class_count: int, task_name: str) -> None:
        """Label the sources if possible; the vote needs no labels, so a failure is only noted."""
        secondary_sources = {reader.source for reader in self.secondary_readers.values()}
        for source in (self.harness.source, *secondary_sources):
            try:
                if source.labelled:
                    self.harness.notes.update(source.map_labels(class_count, task_name))
            except InputError as error:
                self.harness.notes["labels"] = f"not used: {error}"


@contextlib.contextmanager
def open_reader(
    implementations: Mapping[str, Implementation], data: Any, options: Options
) -> Iterator[VoterInputReader]:
    """Open `data`. An implementation without a recipe uses the first declared one."""
    modules = {name: each for name, each in implementations.items() if isinstance(each, nn.Module)}
    options = disable_oracles(options, "layers")
    if modules and isinstance(data := wrap_path(data), TextFile):
        first, *others = modules
        for name in others:
            require_same_tokenizer(modules[first], modules[name], name)
        data = bind_tokenizer(modules[first], data)
    if modules and not options.get("device"):
        options["device"] = models.get_device_and_dtype(next(iter(modules.values())))[0]
    opened = _open_sources(modules, data, options) if is_stored(data) else {}
    sources = {name: each.source for name, each in opened.items()}
    recipe = next((source.recipe for source in sources.values()), None)
    if classes := next((each.classes for each in opened.values() if each.classes), None):
        data = replace(wrap_path(data), classes=classes)
    with (
        disable_cudnn_tf32(),
        open_harness(_PassThrough(recipe), data, options | {"task": None}) as harness,
    ):
        del harness.notes["kernels"]
        for name, each in opened.items():
            harness.notes |= {f"{key} of {name}": note for key, note in each.notes.items()}
        # The vote compares class indices, so all implementations share one class order.
        class_names = next(filter(None, map(get_class_names, modules.values())), ())
        for source in (harness.source, *sources.values()):
            source.model_class_names = class_names
        readers_by_steps: dict[str, _SecondaryReader] = {}
        secondary_readers = {}
        for name, source in sources.items():
            if recipe and (model_recipe := source.recipe):
                harness.notes["preprocessing"] = f"{recipe.describe_steps()} ({recipe.source})"
                if (model_recipe.describe_steps(), model_recipe.channels) != (
                    recipe.describe_steps(),
                    recipe.channels,
                ):
                    harness.notes[f"preprocessing of {name}"] = (
                        f"{model_recipe.describe_steps()} ({model_recipe.source})"
                    )
                    key = f"{model_recipe.describe_steps()} {model_recipe.channels}"
                    secondary_readers[name] = readers_by_steps.setdefault(
                        key, _SecondaryReader(source)
                    )
        yield VoterInputReader(harness, secondary_readers)


def _open_sources(
    modules: Mapping[str, nn.Module], data: Any, options: Options
) -> dict[str, ModelSource]:
    """Open `data` for each model that declares a recipe, or if none does, for the first model."""
    declared = {name: preprocessing.get_declared_recipe(m) for name, m in modules.items()}
    sources_by_recipe: dict[str, ModelSource] = {}
    sources = {}
    for name in [name for name in modules if declared[name]] or list(modules)[:1]:
        if (key := repr(declared[name])) not in sources_by_recipe:
            sources_by_recipe[key] = _open_source(modules[name], data, options | {"workers": 0})
        sources[name] = sources_by_recipe[key]
    return sources


def _open_source(model: nn.Module, data: Any, options: Options) -> ModelSource:
    """If `model` raises, its guessed recipe is kept, and the vote records the crash."""
    try:
        return open_model_source(model, data, options)
    except InputError:
        return open_model_source(model, data, options, infer=False)
