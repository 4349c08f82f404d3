"""torch's rules for mixing devices. A real GPU checks them, and the simulated one must agree."""

import pytest
import torch

from tests.networks import forbid_synchronization

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.parametrize(
    "operation",
    [
        lambda gpu, cpu: gpu + cpu,
        lambda gpu, cpu: cpu[gpu],
        lambda gpu, cpu: torch.cat([gpu, cpu]),
        lambda gpu, cpu: gpu.index_select(0, cpu),
        lambda gpu, cpu: gpu.numpy(),
        lambda gpu, cpu: torch.rand(2, device=gpu.device, generator=torch.Generator()),
    ],
)
def test_mixed_devices_are_refused(operation):
    with pytest.raises((RuntimeError, TypeError), match=r"cuda|device"):
        operation(torch.arange(3, device="cuda"), torch.arange(3))


def test_scalars_indices_and_gradients_cross_devices():
    cpu = torch.ones(3, requires_grad=True)
    result = (cpu.cuda() * torch.tensor(2.0))[torch.tensor([0, 0])]
    (gradient,) = torch.autograd.grad(result.sum(), cpu)
    assert result.is_cuda and gradient.is_cpu
    assert gradient.tolist() == [4, 0, 0]


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), lambda x: x[x > 0], torch.Tensor.cpu])
def test_host_reads_synchronize(read):
    values = torch.ones(3, device="cuda")
    with forbid_synchronization(values.device), pytest.raises(RuntimeError, match="synchroniz"):
        read(values)
