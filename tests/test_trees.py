from collections import namedtuple
from dataclasses import dataclass

import torch

from dnnfl_fast.trees import concatenate_rows, flatten_structure, get_row_shape, move_tensors


def make_detections(*counts):
    return [{"boxes": torch.rand(n, 4), "labels": torch.randint(5, (n,))} for n in counts]


def test_nested_structure_round_trips_without_values_that_have_no_rows():
    @dataclass
    class Heads:
        depth: torch.Tensor
        loss: torch.Tensor

    pair = namedtuple("Pair", "logits heads")(
        torch.rand(3, 2), Heads(torch.rand(3), torch.rand(()))
    )
    tree = flatten_structure({"pair": pair, "cache": object()}, 3)
    assert get_row_shape(tree) == {"pair.logits": (2,), "pair.heads.depth": ()}
    logits, heads = tree[1:].unflatten().pair
    assert torch.equal(logits, pair.logits[1:]) and torch.equal(heads.depth, pair.heads.depth[1:])


def test_detections_survive_padding_and_concatenation():
    first, second = make_detections(2, 0), make_detections(0, 5, 1)
    tree = concatenate_rows([flatten_structure(first, 2), flatten_structure(second, 3)])
    assert len(tree) == 5
    for actual, expected in zip(tree.unflatten(), first + second, strict=True):
        assert actual.keys() == expected.keys()
        assert all(torch.equal(actual[key], expected[key]) for key in expected)


def test_casting_leaves_integers_unchanged():
    tree = move_tensors(flatten_structure(make_detections(2), 1), dtype=torch.float16)
    assert (tree["boxes"].dtype, tree["labels"].dtype) == (torch.float16, torch.int64)
