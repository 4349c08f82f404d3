"""Map class names, from directories, tables or arrays, to a model's class indices."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from dnnfl_fast.errors import InputError

Classes = Sequence[str] | Mapping[str, int]
"""The model's class names in its order, or each name's index."""

_Matches = dict[str, set[int]]
"""The class indices that each name of the data could refer to."""

SORTED_RULE = "sorted names"

_SYNSET = re.compile(r"n\d{8}(?!\d)", re.IGNORECASE)
_GENERIC_NAME = re.compile(r"(?:label|class)?[ _]?(\d+)", re.IGNORECASE)
_IMAGENET_CLASS_COUNT = 1000
_CLASS_LIST_HINT = (
    "list the data's class names in the model's order (--classes FILE, or classes= in Python)"
)


class ClassMap(NamedTuple):
    indices: dict[str, int]
    """The class index of each name in the data."""
    rule: str
    names: dict[int, str]
    """The display name of each class index, where it is known."""

    def __str__(self) -> str:
        pairs = [f"{name}={index}" for name, index in list(self.indices.items())[:3]]
        if not pairs:
            return f"by {self.rule}"
        return f"by {self.rule} ({', '.join(pairs)}{', ...' if len(self.indices) > 3 else ''})"


def normalize_name(name: str) -> str:
    """Normalize letter case, whitespace and Unicode composition."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def map_classes(
    names: Sequence[str],
    class_count: int,
    classes: Classes | None,
    model_class_names: Sequence[str] = (),
) -> ClassMap:
    """Map each name to a class index, by the first rule of docs/labels.md that applies.

    Args:
        names: The distinct class names in the data.
        class_count: The number of the model's outputs.
        classes: The user's class list, which takes precedence over every other rule.
        model_class_names: The model's own class names by index, such as its `id2label`.

    Returns:
        The indices, and the rule that produced them.

    Raises:
        InputError: If a name has no index, or more than one.
    """
    if class_count < 2:
        raise InputError("labels need a score for each of two or more classes; the model gives one")
    if classes is not None:
        class_map = _map_by_class_list(names, class_count, classes)
    elif model_class_map := _map_by_model_names(names, class_count, model_class_names):
        class_map = model_class_map
    elif class_count == _IMAGENET_CLASS_COUNT and all(map(_SYNSET.match, names)):
        class_map = _map_by_synset(names)
    elif _are_numbers(names):
        display_names = get_display_names(None, model_class_names)
        class_map = ClassMap({name: int(name) for name in names}, "their numbers", display_names)
    elif len(names) == class_count:
        class_map = _map_by_class_list(names, class_count, sorted(names))
        class_map = class_map._replace(rule=SORTED_RULE)
    else:
        raise InputError(
            f"{len(names)} class names for a model with {class_count} classes "
            f"({', '.join(map(repr, names[:10]))}{', ...' if len(names) > 10 else ''}): "
            f"{_CLASS_LIST_HINT}"
        )
    for name, index in class_map.indices.items():
        if not 0 <= index < class_count:
            raise InputError(
                f"class {name!r} is {index} by {class_map.rule}, but the model has classes 0 to "
                f"{class_count - 1}: {_CLASS_LIST_HINT}"
            )
    return class_map


def list_candidate_class_lists(
    names: Collection[str], class_count: int, model_class_names: Sequence[str], *, are_strings: bool
) -> list[list[str]]:
    """List the class orders that numeric `names` allow, if there is more than one.

    Args:
        names: The distinct class names in the data.
        class_count: The number of the model's outputs.
        model_class_names: The model's own class names by index.
        are_strings: Whether training code would read the names as strings, and so may have sorted
            "10" before "2". True of directory names, and false of a table's or array's numbers.

    Returns:
        Values for `classes`, numeric order first; or an empty list if the order is unambiguous.
    """
    if not names or not _are_numbers(names):
        return []
    are_indices = max(map(int, names)) < class_count
    width = min(map(len, names)) if any(name != str(int(name)) for name in names) else 1
    numeric_order = [str(index).zfill(width) for index in range(class_count)]
    if len(model_class_names) == class_count and set(names) <= set(model_class_names):
        # A number in a table or an array may be either an index or one of the model's names.
        if are_strings or not are_indices:
            return []
        alternative_order = list(model_class_names)
    elif not are_strings or get_display_names(None, model_class_names):
        return []
    else:
        if len(names) == class_count:
            numeric_order = sorted(names, key=int)
        elif not are_indices:
            return []
        alternative_order = sorted(numeric_order)
    is_ambiguous = _match_names(names, numeric_order) != _match_names(names, alternative_order)
    return [numeric_order, alternative_order] if is_ambiguous else []


def get_display_names(
    classes: Classes | None, model_class_names: Sequence[str] = ()
) -> dict[int, str]:
    """Return the name of each class index: from `classes`, or the model's unless generic."""
    if classes is not None:
        return {index: name for name, index in _enumerate_classes(classes)}
    matches = map(_GENERIC_NAME.fullmatch, model_class_names)
    are_generic = all(match and int(match[1]) == index for index, match in enumerate(matches))
    return {} if are_generic else dict(enumerate(model_class_names))


def _map_by_class_list(names: Sequence[str], class_count: int, classes: Classes) -> ClassMap:
    # A header line, or a list of only the data's classes, would shift every label.
    if not isinstance(classes, Mapping) and len(classes) != class_count:
        raise InputError(
            f"the class list has {len(classes)} names, but the model has {class_count} classes: "
            "give one for each, in the model's order, with no header"
        )
    matches = _match_names(names, classes)
    # Numbers are indices already, unless the list assigns one of them another index.
    if _are_numbers(names) and all(matches[name] <= {int(name)} for name in names):
        matches = {name: {int(name)} for name in names}
    indices = _require_unique_matches(matches, "the given class list")
    return ClassMap(indices, "the given class list", get_display_names(classes))


def _map_by_model_names(
    names: Sequence[str], class_count: int, model_class_names: Sequence[str]
) -> ClassMap | None:
    """Return None if the model's names do not determine the indices and do not contradict them."""
    if len(model_class_names) != class_count:
        return None
    display_names = get_display_names(None, model_class_names)
    matches = _match_names(names, model_class_names)
    if not all(matches.values()):
        if not display_names or _are_numbers(names):
            return None
        if all(map(_SYNSET.match, names)):
            matches = _match_synsets(names, model_class_names)
    rule = "the model's class names"
    return ClassMap(
        _require_unique_matches(matches, rule, f": {_CLASS_LIST_HINT}"), rule, display_names
    )


def _map_by_synset(names: Sequence[str]) -> ClassMap:
    descriptions = _load_imagenet_descriptions()
    matches = _match_names(names, list(descriptions))
    return ClassMap(
        _require_unique_matches(matches, "ImageNet's 1,000 synsets"),
        "ImageNet synsets",
        dict(enumerate(f"{synset} {text}" for synset, text in descriptions.items())),
    )


def _match_synsets(names: Sequence[str], model_class_names: Sequence[str]) -> _Matches:
    """Match synsets to a model's class names through their ImageNet descriptions."""
    descriptions = _load_imagenet_descriptions()
    # Descriptions are not unique ("crane") and vary between libraries, so a model that has
    # ImageNet's order, possibly after a background class, is matched by position.
    offset = len(model_class_names) - len(descriptions)
    if offset >= 0:
        pairs = zip(descriptions.values(), model_class_names[offset:], strict=True)
        if sum(_get_first_term(a) == _get_first_term(b) for a, b in pairs) > 0.9 * len(
            descriptions
        ):
            indices = {synset: offset + index for index, synset in enumerate(descriptions)}
            return _match_names(names, indices)
    texts = {name: descriptions.get(_get_match_key(name), name) for name in names}
    terms = {name: text.partition(",")[0] for name, text in texts.items()}
    matches = _match_names([*texts.values(), *terms.values()], model_class_names)
    return {name: matches[texts[name]] or matches[terms[name]] for name in names}


def _load_imagenet_descriptions() -> dict[str, str]:
    """Return each synset's comma-separated synonyms, in the order of the class indices."""
    from timm.data import ImageNetInfo

    imagenet = ImageNetInfo("imagenet-1k")
    return {name: imagenet.label_name_to_description(name) for name in imagenet.label_names()}


def _match_names(names: Collection[str], classes: Classes) -> _Matches:
    """Match each name by the strictest comparison that matches any class."""
    comparisons: list[tuple[Callable[[str], str], Callable[[str], list[str]]]] = [
        (str, lambda entry: [entry]),
        (str, lambda entry: entry.split(",")[:1]),
        (_get_match_key, lambda entry: [entry, entry.partition(",")[0]]),
        (_get_match_key, lambda entry: entry.split(",")),
    ]
    matches: _Matches = {name: set() for name in names}
    for get_key, get_spellings in comparisons:
        if all(matches.values()):
            break
        indices_by_key = defaultdict(set)
        for entry, index in _enumerate_classes(classes):
            for spelling in get_spellings(entry):
                indices_by_key[get_key(spelling)].add(index)
        matches = {name: matches[name] or indices_by_key[get_key(name)] for name in names}
    return matches


def _require_unique_matches(matches: _Matches, origin: str, hint: str = "") -> dict[str, int]:
    for name, indices in matches.items():
        if len(indices) != 1:
            problem = "several times" if indices else "not"
            raise InputError(f"class {name!r} is {problem} in {origin}{hint}")
    return {name: min(indices) for name, indices in matches.items()}


def _get_match_key(name: str) -> str:
    """Drop the text after a synset, leading zeros, letter case and word separators."""
    if synset := _SYNSET.match(name):
        return synset[0].lower()
    if name.isdecimal():
        return str(int(name))
    return normalize_name(re.sub(r"[_,]|(?<=\w)-(?=\w)", " ", name))


def _get_first_term(description: str) -> str:
    return _get_match_key(description.partition(",")[0])


def _are_numbers(names: Collection[str]) -> bool:
    return all(name.isdecimal() for name in names)


def _enumerate_classes(classes: Classes) -> list[tuple[str, int]]:
    if isinstance(classes, Mapping):
        return [(str(name), index) for name, index in classes.items()]
    return [(str(name), index) for index, name in enumerate(classes)]
