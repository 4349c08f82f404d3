"""The tokenizer that a model's weights were trained with."""

from dataclasses import replace
from typing import Any

from torch import nn

from dnnfl_fast.data import TextFile
from dnnfl_fast.errors import InputError


def bind_tokenizer(model: nn.Module, data: Any) -> Any:
    """Fill the unset fields of a `TextFile` from `model`; return other `data` unchanged."""
    if not isinstance(data, TextFile):
        return data
    tokenizer = load_tokenizer(model) if data.tokenizer is None else data.tokenizer
    if tokenizer is None:
        raise InputError(
            f"{data.path} is read as text, but the model has no tokenizer: save one beside it, or "
            "set model.tokenizer. For a table of image labels, use --labels"
        )
    position_count = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    if data.max_length is None and 0 < (position_count or 0) < tokenizer.model_max_length:
        # RoBERTa's position indices start after its padding index.
        embeddings = getattr(getattr(model, "base_model", None), "embeddings", None)
        padding_index = getattr(embeddings, "padding_idx", None)
        offset = 0 if padding_index is None else padding_index + 1
        data = replace(data, max_length=(position_count or 0) - offset)
    if data.mask_tokens is None:
        data = replace(data, mask_tokens=is_masked_language_model(model))
    return replace(data, tokenizer=tokenizer)


def load_tokenizer(model: nn.Module) -> Any:
    """Return `model.tokenizer`, else the one saved with a transformers model, else None."""
    if (tokenizer := getattr(model, "tokenizer", None)) is not None:
        return tokenizer
    config: Any = getattr(model, "config", None)
    if not getattr(config, "name_or_path", None):
        return None
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            config.name_or_path, trust_remote_code=False
        )
    except Exception as error:  # HTTP clients, and so their errors, change between releases.
        raise InputError(f"cannot load the tokenizer of {config.name_or_path}: {error}") from error
    # Without tokenizer files, transformers builds one that has only special tokens.
    if not tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens):
        return None
    # A decoder that classifies finds its last token by this index.
    if tokenizer.pad_token_id is None and getattr(config, "pad_token_id", None) is not None:
        tokenizer.pad_token_id = config.pad_token_id
    return tokenizer


def require_same_tokenizer(model: nn.Module, other: nn.Module, name: str) -> None:
    """Raise `InputError` if `other`, called `name`, has another vocabulary than `model`."""
    tokenizers = load_tokenizer(model), load_tokenizer(other)
    if None not in tokenizers and tokenizers[0].get_vocab() != tokenizers[1].get_vocab():
        raise InputError(f"{name} has another tokenizer than the model, so it takes other inputs")


def is_masked_language_model(model: nn.Module) -> bool:
    """Whether `model` is one of transformers' masked language models, or a subclass."""
    return any(base.__name__.endswith("ForMaskedLM") for base in type(model).__mro__)
