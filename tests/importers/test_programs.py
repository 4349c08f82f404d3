import io
import json
import zipfile

import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl
from tests import networks
from tests.importers import exports

pytestmark = pytest.mark.filterwarnings("ignore")


class CreateFile:
    """Unpickling it creates `path`."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


class TwoInputs(nn.Module):
    def forward(self, input, keptMask):
        with torch.no_grad():
            weights = keptMask.float().masked_fill(keptMask == 0, -torch.inf).softmax(1)
        scaled = input.clone()
        scaled[:, 0] *= 2
        first, second = (scaled * weights).chunk(2, 1)
        return {"logits": first - second, "largest": scaled.max(1).values}


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    model, inputs = networks.build_resnet().eval(), torch.randn(24, 3, 16, 16)
    program = exports.export_program(model, inputs, batch_size=1)
    torch.export.save(program, path := tmp_path_factory.mktemp("pt2") / "resnet.pt2")
    return model, inputs, program, path


def replace_member(source, target, suffix, edit):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith(suffix) else old.read(name))
    return target


def test_programs_and_files_give_the_spectrum_of_the_eager_model(resnet):
    original, inputs, program, path = resnet
    data = inputs, torch.arange(24) % 3
    _, activations = networks.capture_activations(original, inputs, ["blocks.0.conv1"])
    expected = {"blocks.0.conv1.conv2d_1": activations["blocks.0.conv1"]}
    failed = original(inputs).argmax(1) != data[1]
    for model in (program, program.module(), dnnfl.load_model(path)):
        spectrum = dnnfl.collect(model, data, layers="blocks.0.conv1.*")
        networks.assert_counts(spectrum, expected, failed, margin=1e-4)
    assert dnnfl.localize(original, inputs, reference=program).verdict == "no-failures"


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_saved_sequence_model_runs_on_any_batch_size(batch_size, tmp_path):
    original, inputs = exports.Encoder().eval(), torch.randint(20, (7, 5))
    torch.export.save(exports.export_program(original, inputs, batch_size), tmp_path / "m.pt2")
    model = dnnfl.load_model(tmp_path / "m.pt2")
    torch.testing.assert_close(model(inputs), original(inputs))
    with pytest.raises(dnnfl.InputError, match=r"exported for ids of shape \(5,\)"):
        model(inputs[:, :3])


def test_named_inputs_and_outputs_subgraphs_and_writes_through_views(tmp_path):
    inputs = {"input": torch.randn(5, 4), "keptMask": torch.tensor([[1, 1, 0, 1]] * 5)}
    shapes = {name: {0: torch.export.Dim.AUTO} for name in inputs}
    program = torch.export.export(TwoInputs(), (), inputs, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    torch.testing.assert_close(
        dnnfl.load_model(tmp_path / "m.pt2")(**inputs), TwoInputs()(**inputs)
    )
    assert dnnfl.localize(program, inputs, reference=TwoInputs()).verdict == "no-failures"


def test_pickles_and_expressions_in_a_file_do_not_run(resnet, tmp_path):
    original, inputs, _, path = resnet
    marker, pickled = tmp_path / "marker", io.BytesIO()
    torch.save(CreateFile(marker), pickled)
    path = replace_member(path, tmp_path / "a.pt2", "model.pt", lambda _: pickled.getvalue())

    def add_guard(content):
        return json.dumps(json.loads(content) | {"guards_code": [f"open({str(marker)!r}, 'w')"]})

    path = replace_member(path, tmp_path / "b.pt2", "models/model.json", add_guard)
    torch.testing.assert_close(dnnfl.load_model(path)(inputs), original(inputs))
    assert not marker.exists()


@pytest.mark.parametrize(
    ("suffix", "old", "new"),
    [
        ("weights_config.json", b'"use_pickle": false', b'"use_pickle": true'),
        ("models/model.json", b"torch.ops.aten.relu.default", b"torch.load"),
        ("models/model.json", b"torch.ops.aten.relu.default", b"torch.ops.aten.from_file.default"),
    ],
)
def test_pickled_weights_and_other_functions_require_opting_in(suffix, old, new, resnet, tmp_path):
    path = replace_member(resnet[3], tmp_path / "m.pt2", suffix, lambda c: c.replace(old, new))
    with pytest.raises(dnnfl.InputError, match="--allow-pickle"):
        dnnfl.load_model(path)
