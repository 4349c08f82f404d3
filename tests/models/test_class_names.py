from types import SimpleNamespace

import pytest
from torch import nn

from dnnfl_fast.harness import open_harness
from dnnfl_fast.models.class_names import get_class_names
from tests.networks import build_resnet


def build_classifier(id2label):
    model = build_resnet()
    model.config = SimpleNamespace(id2label=id2label)
    return model


@pytest.mark.parametrize(
    ("id2label", "expected"),
    [
        ({1: "cat", 0: "eel"}, ("eel", "cat")),
        ({"1": "cat", "0": "eel"}, ("eel", "cat")),
        ({0: "LABEL_0", 1: "LABEL_1"}, ()),
        ({1: "cat", 2: "eel"}, ()),
        (None, ()),
    ],
)
def test_id2label_is_ordered_by_index(id2label, expected):
    assert get_class_names(build_classifier(id2label)) == expected


def test_timm_label_names_are_read():
    model = build_resnet()
    model.pretrained_cfg = {"label_names": ["eel", "cat"]}
    assert get_class_names(model) == ("eel", "cat")


def test_wrapper_inherits_names_unless_it_has_its_own_head():
    classifier = build_classifier({0: "eel", 1: "cat", 2: "dog"})
    assert get_class_names(nn.Sequential(classifier, nn.Softmax(1))) == ("eel", "cat", "dog")
    assert get_class_names(nn.Sequential(classifier, nn.Linear(3, 3))) == ()


def test_harness_passes_names_to_source(image_directory):
    with open_harness(
        build_classifier({0: "eel", 1: "cat", 2: "dog"}), image_directory, {}
    ) as harness:
        assert harness.source.model_class_names == ("eel", "cat", "dog")
