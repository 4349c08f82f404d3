"""The numerical comparison of all outputs with a reference's."""

from functools import partial

import pytest
import torch

from dnnfl_fast.errors import InputError
from dnnfl_fast.tasks import compute_distance, compute_output_scales, get_default_tolerance
from dnnfl_fast.trees import TensorTree, flatten_structure


def test_large_output_does_not_hide_error_in_small_output():
    reference = TensorTree({"logits": torch.full((2, 900), 1e4), "boxes": torch.ones(2, 4)})
    outputs = TensorTree({**reference.tensors, "boxes": torch.tensor([[1.0] * 4, [1.5] * 4])})
    assert compute_distance(outputs, reference).tolist() == [0, 0.5]


def test_output_near_zero_is_compared_at_the_typical_scale():
    reference = torch.tensor([1e-9, 2.0, 0, 0, -2])
    assert compute_distance(reference + 1e-6, reference).max() < 1e-6
    scales = compute_output_scales(reference)
    assert compute_distance(reference[:1] + 1e-6, reference[:1], scales=scales) < 1e-6


@pytest.mark.parametrize("masked", [-torch.inf, -1e9, torch.finfo().min])
def test_shared_masks_are_equal_and_hide_nothing(masked):
    reference = torch.tensor([[masked, 2.0]] * 4)
    outputs = torch.tensor([[masked, 2], [masked, 3], [0, 2], [masked, torch.nan]])
    equal, scaled, unmasked, invalid = compute_distance(outputs, reference).tolist()
    assert (equal, scaled, invalid) == (0, 0.5, torch.inf) and unmasked >= 1


def test_padded_tokens_are_ignored():
    reference, mask = torch.ones(2, 3, 4), torch.tensor([[1, 1, 0], [1, 1, 1]])
    outputs = reference.index_fill(1, torch.tensor(2), torch.nan)
    assert compute_distance(outputs, reference, mask).tolist() == [0, torch.inf]


def test_integer_distance_is_the_fraction_that_differs():
    reference = torch.tensor([[1000, 1001, 5, 6]] * 2)
    outputs = reference + torch.tensor([[0, 0, 0, 0], [1, 0, 0, 0]])
    assert compute_distance(outputs, reference).tolist() == [0, 0.25]


def test_detections_are_compared_regardless_of_order_and_padding():
    boxes = torch.tensor([[0.0, 0, 10, 10], [20, 20, 30, 30], [5, 5, 9, 9]])
    row = {
        "boxes": boxes,
        "labels": torch.tensor([1, 2, 1]),
        "scores": torch.tensor([0.6, 0.5, 0.05]),
    }

    def select(*indices):
        return {key: tensor[list(indices)] for key, tensor in row.items()}

    shifted = select(0, 1) | {"boxes": boxes[:2] * 1.05}
    outputs = flatten_structure([select(1, 0), select(0, 1, 2), select(1), shifted, select()], 5)
    reference = flatten_structure([select(0, 1)] * 4 + [select()], 5)
    assert compute_distance(outputs, reference).tolist() == pytest.approx(
        [0, 0.05, 0.6, 0.05, 0], 1e-4
    )


def test_outputs_are_paired_across_structures_or_rejected():
    logits = torch.ones(2, 3)
    tree = TensorTree({"hidden": torch.zeros(2, 5), "logits": logits})
    assert compute_distance(2 * logits, tree).tolist() == [1, 1]
    with pytest.raises(InputError, match=r"\(2,\) per input, but the reference \(3,\)"):
        compute_distance(logits[:, :2], logits)


def test_default_tolerance_follows_the_lower_precision(request):
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    single, half, bfloat = (get_default_tolerance(torch.float32, dtype, cpu) for dtype in dtypes)
    assert single < 1e-3 < half < bfloat
    assert get_default_tolerance(torch.float32, torch.float32, cpu, cuda) == half
    for backend in (torch.backends.cudnn.conv, torch.backends.cudnn.rnn):
        request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
        backend.fp32_precision = "ieee"
    assert get_default_tolerance(torch.float32, torch.float32, cuda) == single
