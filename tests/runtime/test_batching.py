import pytest
import torch

from dnnfl_fast.runtime import BatchPlanner


def test_batches_halve_until_they_fit_and_cover_each_row_once():
    def work(start, stop):
        if stop - start > 3:
            raise torch.OutOfMemoryError("out of memory")
        return list(range(start, stop))

    sizes = []
    batches = list(BatchPlanner(16, sizes.append).run_batches(10, work))
    assert [row for batch in batches for row in batch] == list(range(10))
    assert sizes == [5, 2]


@pytest.mark.parametrize(("message", "call_count"), [("out of memory", 3), ("bad shape", 1)])
def test_error_is_raised_if_smaller_batches_cannot_help(message, call_count):
    calls = []

    def work(start, stop):
        calls.append(stop - start)
        raise RuntimeError(message)

    with pytest.raises(RuntimeError, match=message):
        list(BatchPlanner(4).run_batches(8, work))
    assert len(calls) == call_count


@pytest.mark.parametrize(
    ("input_shape", "output_shape", "expected"),
    [((3, 32, 32), (10,), 256), ((3, 224, 224), (1000,), 16), ((128,), (128, 50257), 8)],
)
def test_inference_batch_size_accounts_for_inputs_and_outputs(input_shape, output_shape, expected):
    inputs, outputs = (torch.zeros(()).expand(2, *shape) for shape in (input_shape, output_shape))
    assert BatchPlanner.for_inference(inputs, outputs).batch_size == expected
