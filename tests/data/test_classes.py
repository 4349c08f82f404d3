import numpy as np
import pytest
from PIL import Image
from timm.data import ImageNetInfo
from torchvision import datasets
from torchvision.models import ResNet18_Weights

import dnnfl_fast as dnnfl
from dnnfl_fast.data import DirectorySource
from dnnfl_fast.data.classes import list_candidate_class_lists, map_classes

IMAGENET = ImageNetInfo("imagenet-1k")
SYNSETS = IMAGENET.label_names()
DESCRIPTIONS = [IMAGENET.index_to_description(index) for index in range(1000)]
CATEGORIES = ResNet18_Weights.DEFAULT.meta["categories"]
NUMBERS = [str(number) for number in range(12)]


def get_indices(names, model_class_names, classes=None):
    class_map = map_classes(names, len(model_class_names), classes, model_class_names)
    return list(class_map.indices.values())


def open_directories(root, names, **options):
    for name in names:
        (root / name).mkdir(exist_ok=True)
        Image.new("RGB", (2, 2)).save(root / name / "image.png")
    return DirectorySource(dnnfl.ImageFolder(root, **options), dnnfl.Recipe())


@pytest.mark.parametrize("first", [0, 1])
def test_numeric_directories_have_numeric_and_torchvision_order(tmp_path, first):
    names = [str(number) for number in range(first, first + 12)]
    candidates = open_directories(tmp_path, names).get_candidate_class_lists(12)
    assert candidates == [names, datasets.ImageFolder(tmp_path).classes]
    for classes in candidates:
        source = open_directories(tmp_path, names, classes=classes)
        assert source.get_candidate_class_lists(12) == []
        source.map_labels(12)
        (batch,) = source[range(12)]
        assert [classes[label] for label in batch.labels] == sorted(names)


@pytest.mark.parametrize(
    ("names", "model_class_names", "are_strings", "expected"),
    [
        (["0", "2", "10"], [], True, [NUMBERS, sorted(NUMBERS)]),
        (NUMBERS, [f"LABEL_{index}" for index in range(12)], True, [NUMBERS, sorted(NUMBERS)]),
        (NUMBERS, sorted(NUMBERS), False, [NUMBERS, sorted(NUMBERS)]),
        (NUMBERS, sorted(NUMBERS), True, []),
        (NUMBERS, list("abcdefghijkl"), True, []),
        (NUMBERS, [], False, []),
        (["0", "1"], [], True, []),
        (["00", "02", "10"], [], True, []),
        (["0", "12"], [], True, []),
        (["a", "10", "2"], [], True, []),
    ],
)
def test_candidates_exist_only_for_ambiguous_order(names, model_class_names, are_strings, expected):
    candidates = list_candidate_class_lists(names, 12, model_class_names, are_strings=are_strings)
    assert candidates == expected


@pytest.mark.parametrize(
    ("names", "model_class_names", "expected"),
    [
        (["blue", "green", "red"], ["red", "green", "blue"], [2, 1, 0]),
        (["Sea_Lion"], ["seal", "sea lion", "walrus"], [1]),
        (["b", "a"], ["LABEL_0", "LABEL_1"], [1, 0]),
        (["LABEL_10", "LABEL_2"], [f"LABEL_{index}" for index in range(11)], [10, 2]),
        (["2", "0"], ["red", "green", "blue"], [2, 0]),
        (["2", "10"], sorted(NUMBERS), [4, 2]),
        (["tench", "Carassius_auratus", "Cardigan", "cardigan"], DESCRIPTIONS, [0, 1, 264, 474]),
        (["n01440764", "n02102040"], ["English springer", "church", "tench"], [2, 0]),
        (["n01440764", "n02102040"], ["n02102040", "n01440764"], [1, 0]),
        (["n01440764", "n02102040"], DESCRIPTIONS[::-1], [999, 782]),
        (SYNSETS, DESCRIPTIONS, range(1000)),
        (SYNSETS, CATEGORIES, range(1000)),
        (SYNSETS, [f"LABEL_{index}" for index in range(1000)], range(1000)),
        (SYNSETS, ["background", *DESCRIPTIONS], range(1, 1001)),
    ],
)
def test_model_class_names_determine_indices(names, model_class_names, expected):
    np.testing.assert_array_equal(get_indices(names, model_class_names), expected)


@pytest.mark.parametrize(
    ("names", "model_class_names", "message"),
    [
        (["cats", "dogs"], ["dog", "cat"], "'cats' is not in the model's class names.*--classes"),
        (["crane"], ["crane", "tench", "crane"], "'crane' is several times"),
        (["n01440764"], ["dog", "cat"], "'n01440764' is not in"),
    ],
)
def test_name_without_unique_model_class_is_rejected(names, model_class_names, message):
    with pytest.raises(dnnfl.InputError, match=message):
        get_indices(names, model_class_names)


def test_class_list_overrides_model_class_names():
    assert get_indices(["cat", "dog"], ["dog", "cat"], classes=["cat", "dog"]) == [0, 1]


def test_numbers_are_indices_into_class_list_with_some_numeric_names():
    assert map_classes(["1", "2"], 3, ["0", "1", "A"]).indices == {"1": 1, "2": 2}
    with pytest.raises(dnnfl.InputError, match="'2' is not in"):
        map_classes(["1", "2"], 3, ["1", "0", "A"])


def test_directory_without_images_is_not_a_class(tmp_path):
    (tmp_path / "annotations").mkdir()
    source = open_directories(tmp_path, ["cat", "dog"])
    with pytest.raises(dnnfl.InputError, match="2 class names for a model with 3 classes"):
        source.map_labels(3)
    assert source.map_labels(2) == {"labels": "by sorted names (cat=0, dog=1)"}
