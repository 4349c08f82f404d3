"""Selection of a checkpoint's state dict, and strict loading of it into a model."""

import re
import sys
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dnnfl_fast.errors import InputError
from dnnfl_fast.files import PathLike
from dnnfl_fast.models.checkpoint_formats import read_checkpoint, read_id2label

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")
_IGNORED_ENTRY_PATTERN = re.compile(r"optim|_extra_state$")
_WRAPPER_PREFIXES = ("module.", "model.", "_orig_mod.")
_WRAPPER_PATTERN = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_SHARD_NAME_PATTERN = re.compile(r"-\d{5}-of-\d{5}\.\w+$")


@dataclass(frozen=True)
class SavedWeights:
    state: Mapping[str, Any]
    origin: str
    """The checkpoint's path, and the key under which `state` is stored."""


def read_weights(path: PathLike, allow_pickle: bool = False) -> SavedWeights:
    """Read a checkpoint and select its state dict.

    Args:
        path: A checkpoint that `read_checkpoint` accepts.
        allow_pickle: Whether to unpickle arbitrary objects, which runs code from the file.

    Returns:
        The state dict at the top level, under a conventional key, or the only one under any key.
    """
    content, origin = read_checkpoint(path, allow_pickle), str(path)
    while isinstance(content, Mapping):
        candidates = [
            key
            for key, value in content.items()
            if _contains_weights(value) and not _IGNORED_ENTRY_PATTERN.search(str(key))
        ]
        if not candidates and _contains_weights(content):
            return SavedWeights(content, origin)
        if not candidates:
            key_list = ", ".join(map(str, list(content)[:8]))
            raise InputError(f"{path} holds no state dict (its keys: {key_list or 'none'})")
        key = next((key for key in _STATE_DICT_KEYS if key in candidates), candidates[0])
        other_keys = ", ".join(str(other) for other in candidates if other != key)
        if other_keys and key not in _STATE_DICT_KEYS:
            raise InputError(
                f"{path} holds several state dicts ({key}, {other_keys}): "
                "save the one to load in its own file, or under the key 'state_dict'"
            )
        origin += f", under {key!r}" + (f" (not {other_keys})" if other_keys else "")
        content = content[key]
    if not isinstance(content, nn.Module):
        raise InputError(f"{path} holds no state dict, but a {type(content).__name__}")
    return SavedWeights(content.state_dict(), origin)


def load_weights(model: nn.Module, weights: SavedWeights, source: PathLike) -> str:
    """Load `weights` strictly: a missing, unexpected or misshapen key raises `InputError`.

    Args:
        model: The model to modify in place.
        weights: The result of `read_weights`.
        source: The checkpoint's path.

    Returns:
        `weights.origin`, followed by the transformations that were applied to the keys.
    """
    expected = model.state_dict(keep_vars=True)
    state, transformations = _adapt_state_dict(model, weights.state)
    # safetensors stores tied weights under only one of their keys.
    loaded = {id(value): state[key] for key, value in expected.items() if key in state}
    for key in expected.keys() - state.keys():
        if id(expected[key]) in loaded:
            state[key] = loaded[id(expected[key])]
        elif key.endswith(".num_batches_tracked"):  # Checkpoints before torch 0.4.1 lack it.
            state[key] = expected[key]
    # `_metadata` holds each module's state dict version, by module name.
    versioned = weights.state if state.keys() == weights.state.keys() else expected
    state._metadata = getattr(versioned, "_metadata", None) or expected._metadata  # type: ignore[attr-defined]
    try:
        model.load_state_dict(state)
    except (RuntimeError, KeyError) as error:
        lines = str(error).splitlines()
        reason = " ".join(line.strip()[:200] for line in lines[1:4] or lines)
        if _SHARD_NAME_PATTERN.search(str(source)):
            reason = f"it is one shard of a checkpoint, so pass its directory. {reason}"
        raise InputError(f"{source} does not fit the model: {reason}") from error
    # Fine-tuning replaces the classes, so the checkpoint's names override the architecture's.
    config: Any = getattr(model, "config", None)
    if hasattr(config, "id2label") and (id2label := read_id2label(source)):
        config.id2label = id2label
        config.label2id = {name: index for index, name in id2label.items()}
    return ", ".join([weights.origin, *transformations])


def infer_class_count(
    model: nn.Module, weights: SavedWeights, class_count: int | None = None
) -> int | None:
    """Return the class count of `weights`, or None if it is that of `model`.

    Args:
        model: The architecture, built with its default head.
        weights: The result of `read_weights`.
        class_count: That of `model`, whose head may then have a row per class and anchor, or an
            extra row for the background. By default the last `Linear` or `Conv2d` is the head.
    """
    expected = model.state_dict()
    if class_count is None:
        layers = [n for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
        expected = {key: expected[key] for n in layers[-1:] if (key := f"{n}.weight") in expected}
    state = weights.state
    if not expected.keys() <= state.keys():
        state = _adapt_state_dict(model, state)[0]
    for key, built in expected.items():
        saved = state.get(key)
        if isinstance(saved, Tensor) and saved.ndim and len(saved) != len(built):
            class_count = class_count or len(built)
            count, remainder = divmod(len(saved) * class_count, len(built))
            return max(1, class_count + len(saved) - len(built) if remainder else count)
    return None


def _contains_weights(content: Any) -> bool:
    if isinstance(content, nn.Module):
        return True
    if not isinstance(content, Mapping) or not all(isinstance(key, str) for key in content):
        return False
    is_nested = any(_contains_weights(content.get(key)) for key in _STATE_DICT_KEYS)
    return is_nested or any(isinstance(value, Tensor) for value in content.values())


def _adapt_state_dict(
    model: nn.Module, saved_state: Mapping[str, Any]
) -> tuple[OrderedDict[str, Any], list[str]]:
    """Return `saved_state` with the keys of `model`, and a description of each transformation."""
    expected = model.state_dict()
    state, transformations = _match_wrapper_prefixes(saved_state, expected)
    pruned_keys = [
        key.removesuffix("_orig")
        for key in state.keys() - expected.keys()
        if key.endswith("_orig") and f"{key.removesuffix('_orig')}_mask" in state
    ]
    for key in pruned_keys:
        state[key] = state.pop(f"{key}_orig") * state.pop(f"{key}_mask")
    if pruned_keys:
        transformations.append("pruning masks applied")
    if state.keys() != expected.keys() and "transformers" in sys.modules:
        original_keys = set(state)
        _convert_transformers_keys(model, state)
        if original_keys - state.keys():
            transformations.append("keys converted by transformers")
    return state, transformations


def _match_wrapper_prefixes(
    state: Mapping[str, Any], expected: Mapping[str, Any]
) -> tuple[OrderedDict[str, Any], list[str]]:
    """Add or remove wrapper prefixes, at any depth, so that the keys are those of `expected`."""
    expected_keys = {_WRAPPER_PATTERN.sub("", key): key for key in expected}
    removed_prefix = ""
    while expected_keys.keys().isdisjoint(_WRAPPER_PATTERN.sub("", key) for key in state):
        prefix = next((p for p in _WRAPPER_PREFIXES if any(k.startswith(p) for k in state)), None)
        if prefix is None:
            break
        state = _replace_keys(state, [key.removeprefix(prefix) for key in state])
        removed_prefix += prefix

    def match_key(key: str) -> str:
        unwrapped_key = _WRAPPER_PATTERN.sub("", key)
        return key if key in expected else expected_keys.get(unwrapped_key, unwrapped_key)

    matched = _replace_keys(state, [*map(match_key, state)])
    removed_wrappers = (
        match[0] for key in state if key not in matched for match in _WRAPPER_PATTERN.finditer(key)
    )
    prefixes = dict.fromkeys([removed_prefix, *removed_wrappers])
    return matched, [f"without {prefix!r}" for prefix in prefixes if prefix]


def _replace_keys(state: Mapping[str, Any], new_keys: list[str]) -> OrderedDict[str, Any]:
    renamed: OrderedDict[str, Any] = OrderedDict()
    for new_key, (old_key, value) in zip(new_keys, state.items(), strict=True):
        if new_key in renamed:
            raise InputError(f"the checkpoint holds {new_key} twice, once as {old_key}")
        renamed[new_key] = value
    return renamed


def _convert_transformers_keys(module: nn.Module, state: dict[str, Any], prefix: str = "") -> None:
    """Convert, in place, the entries of each transformers model in `module` to its own layout.

    `save_pretrained` renames, splits and omits keys, and only `from_pretrained` reverses that.
    """
    import transformers

    if not isinstance(module, transformers.PreTrainedModel):
        for name, child in module.named_children():
            _convert_transformers_keys(child, state, f"{prefix}{name}.")
        return
    saved = {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}
    if not saved or saved.keys() == module.state_dict().keys():
        return
    # Its load report would repeat the error that `load_weights` raises.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        converted_model, loading_info = type(module).from_pretrained(
            None,
            config=module.config,
            state_dict=dict(saved),
            dtype=module.dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except (TypeError, RuntimeError):
        # A subclass with other arguments, or a failed conversion: strict loading names the keys.
        return
    finally:
        transformers.logging.set_verbosity(verbosity)
    converted = converted_model.state_dict()
    for key in loading_info["missing_keys"]:
        converted.pop(key, None)
    # Entries that `from_pretrained` skipped may fit `module`, whose head can differ from its
    # configuration. A renamed one becomes a meta tensor, which `load_state_dict` rejects by name.
    shapes = dict.fromkeys(loading_info["unexpected_keys"], ())
    shapes |= {key: shape for key, shape, _ in loading_info["mismatched_keys"]}
    for key, shape in shapes.items():
        converted[key] = saved.get(key, torch.empty(shape, device="meta"))
    for key in saved:
        del state[prefix + key]
    state.update({prefix + key: value for key, value in converted.items()})
