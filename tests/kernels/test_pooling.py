import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from dnnfl_fast import kernels
from dnnfl_fast.kernels import pooling


@given(
    st.tuples(st.integers(1, 3), st.sampled_from([8, 88]), st.integers(3, 19), st.integers(3, 19)),
    st.sampled_from([(2, 2, 0), (3, 2, 0), (3, 2, 1), (3, 1, 1)]),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.booleans(),
)
def test_pooling_equals_torch(backend, shape, window, dtype, average):
    if kernels.get_backend(backend).name == "numba":
        pytest.skip("torch pools where the extension is absent")
    dtype = dtype if backend.type == "cuda" else torch.float32
    images = torch.randn(shape).to(backend, dtype, memory_format=torch.channels_last)
    images[0, 1, 1, 1], images[0, 2, 1, 1], images[0, 3] = torch.nan, torch.inf, -torch.inf
    assert pooling.is_supported(images)
    expected = (F.avg_pool2d if average else F.max_pool2d)(images.cpu().double(), *window)
    found = pooling.pool_images(images, *window, average).cpu()
    torch.testing.assert_close(found, expected.to(dtype), equal_nan=True)
