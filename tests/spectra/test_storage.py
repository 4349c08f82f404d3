import pytest
import torch

from dnnfl_fast.spectra import storage


@pytest.mark.parametrize(
    "values", [[], [0, 7], [-(2**15) - 1, 1], [2**15], [-(2**31) - 1, 0], [-(2**63), 2**63 - 1]]
)
def test_integers_survive_being_narrowed(values, tmp_path):
    storage.write(tmp_path / "saved", {}, {"x": torch.tensor(values, dtype=torch.int64)})
    assert storage.read(tmp_path / "saved")[1]["x"].tolist() == values
