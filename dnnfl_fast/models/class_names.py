"""The class names that a model declares."""

from collections.abc import Mapping

from torch import nn


def get_class_names(model: nn.Module) -> tuple[str, ...]:
    """Return transformers' `config.id2label` or timm's `label_names`, ordered by class index.

    Args:
        model: A classifier, or a wrapper whose parameters all belong to one classifier.

    Returns:
        The names; empty if the model declares none, or only transformers' `LABEL_0` placeholders.
    """
    names = getattr(getattr(model, "config", None), "id2label", None)
    if not names and isinstance(config := getattr(model, "pretrained_cfg", None), Mapping):
        names = config.get("label_names")
    # `load_model` sets this on torchvision's detectors.
    names = names or getattr(model, "published_class_names", None)
    if isinstance(names, Mapping):
        # JSON stores the indices as strings.
        by_index = {str(index): name for index, name in names.items()}
        names = [by_index.get(str(index)) for index in range(len(by_index))]
    if isinstance(names, list | tuple):
        is_placeholder = all(name == f"LABEL_{index}" for index, name in enumerate(names))
        return () if is_placeholder or None in names else tuple(map(str, names))
    children = [child for child in model.children() if next(child.parameters(), None) is not None]
    is_wrapper = len(children) == 1 and next(model.parameters(recurse=False), None) is None
    return get_class_names(children[0]) if is_wrapper else ()
