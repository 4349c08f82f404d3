"""The CPU's attention kernel, against its formula in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dnnfl_fast.kernels import attention
from tests.kernels.test_convolution import select_native_backend  # noqa: F401


@given(
    st.tuples(st.integers(0, 3), st.integers(1, 3)),
    st.tuples(st.integers(1, 40), st.integers(1, 90), st.integers(1, 70)),
    st.sampled_from([None, 0.3, -4.0]),
    st.integers(2, 5),
)
def test_attention_equals_its_formula(batch_shape, sizes, scale, thread_count):
    torch.manual_seed(0)
    (row_count, head_count), (query_count, key_count, depth) = batch_shape, sizes
    query = torch.randn(row_count, head_count, query_count, depth)
    key, value = torch.randn(row_count, key_count, 2, head_count, depth).permute(2, 0, 3, 1, 4)
    scores = query.double() @ key.double().mT * (scale or depth**-0.5)
    assert attention.is_supported(query, key, value)
    actual = attention.attend(query, key, value, scale)
    expected = scores.softmax(-1) @ value.double()
    torch.testing.assert_close(
        actual.double(), expected, atol=1e-5 * abs(10 * (scale or 0.1)), rtol=0
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: thread_count)
        assert torch.equal(attention.attend(query, key, value, scale), actual)


@pytest.mark.parametrize("operand", range(3))
def test_nan_reaches_exactly_the_outputs_that_depend_on_it(operand):
    query, key, value = operands = torch.randn(3, 2, 2, 21, 8)
    operands[operand, 0, 1, 20, 3] = torch.nan
    expected = (query @ key.mT).softmax(-1) @ value
    assert torch.equal(attention.attend(query, key, value).isnan(), expected.isnan())


def test_tensors_that_the_kernel_would_misread_are_unsupported():
    heads = torch.ones(2, 2, 4, 4)
    for other in (heads.mT, heads.half(), heads[:1], heads[:, :1], heads[..., :3], heads[0]):
        assert not attention.is_supported(heads, other, other)
        assert not attention.is_supported(heads, heads, other)
