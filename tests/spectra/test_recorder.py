"""`Spectrum.attach` and the custom operators, against updates from hooks that clone."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dnnfl_fast as dnnfl
from dnnfl_fast import InputError, Spectrum
from tests.importers.exports import save_text_model
from tests.networks import assert_spectra_equal, forbid_synchronization

LAYERS = ["first", "relu#2"]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 6)
        self.relu, self.unused = nn.ReLU(inplace=True), nn.Tanh()

    def forward(self, inputs):
        return self.relu(self.second(self.relu(self.first(inputs)))).sum((1, 2))


def compute_activations(model, inputs):
    first = model.first(inputs)
    return {"first": first, "relu#2": model.second(first.relu()).relu()}


def make_batches(device, count=3):
    return [
        (torch.randn(8, 5, 4, device=device), torch.rand(8, device=device) < 0.5)
        for _ in range(count)
    ]


@pytest.fixture(autouse=True)
def reset_compiler(request):
    yield
    if "compile" in request.node.name:
        torch.compiler.reset()


@pytest.mark.parametrize("unit", ["element", "channel"])
@pytest.mark.parametrize("mask_shape", [None, (8,), (8, 5)])
@pytest.mark.parametrize("uses_autocast", [False, True])
def test_recorder_counts_each_pass_of_a_training_loop(device, unit, mask_shape, uses_autocast):
    model, actual, expected = Network().to(device), Spectrum(unit, -0.1), Spectrum(unit, -0.1)
    with actual.attach(model, LAYERS, channel_axis=-1) as recorder:
        for inputs, failed in make_batches(device):
            mask = mask_shape and torch.rand(mask_shape, device=device) < 0.7
            with torch.autocast(device.type, enabled=uses_autocast):
                model(-inputs)
                with forbid_synchronization(device):
                    outputs = model(inputs)
                    recorder.update(failed, mask=mask)
                expected.update(compute_activations(model, inputs), failed, -1, mask=mask)
            outputs.sum().backward()
    assert_spectra_equal(actual, expected)


def test_recorder_matches_collect_and_restores_the_model_after_an_exception():
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3))
    inputs, labels = torch.randn(30, 4), torch.randint(3, (30,))
    attributes, spectrum = [set(vars(module)) for module in model.modules()], Spectrum()
    with pytest.raises(ZeroDivisionError), spectrum.attach(model, nn.ReLU) as recorder:
        for rows in torch.arange(30).split(8):
            with torch.inference_mode():
                failed = model(inputs[rows]).argmax(1) != labels[rows]
            recorder.update(failed, mask=torch.ones_like(failed))
        raise ZeroDivisionError
    assert attributes == [set(vars(module)) for module in model.modules()]
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    assert spectrum.top(12) == dnnfl.collect(model, (inputs, labels), exact=True).top(12)


def test_recomputation_during_the_backward_pass_is_not_recorded():
    model, spectrum = Network(), Spectrum()
    model.forward = lambda inputs: checkpoint(Network.forward, model, inputs, use_reentrant=False)
    with spectrum.attach(model, "f*") as recorder:
        for inputs, failed in make_batches("cpu"):
            model(inputs).sum().backward()
            recorder.update(failed)
    assert (spectrum.layers, spectrum.passed + spectrum.failed) == (["first"], 24)


def test_recorder_names_each_misuse():
    model, ((inputs, failed),) = Network(), make_batches("cpu", 1)
    with pytest.raises(InputError, match="did you mean first"):
        Spectrum().attach(model, "frist")
    with Spectrum().attach(model, ["first", "unused"]) as recorder:
        model(inputs)
        with pytest.raises(InputError, match="'unused' was not executed"):
            recorder.update(failed)
    with Spectrum().attach(model, "first", -1) as recorder:
        model(inputs)
        recorder.update(failed)
        with pytest.raises(InputError, match="no complete forward pass"):
            recorder.update(failed)
        model(inputs)
        with pytest.raises(InputError, match="first update"):
            recorder.update(failed, mask=torch.ones(8, 5).bool())


def get_compiler(device):
    """Inductor needs a C++ build on a CPU, which takes longer than the rest of this file."""
    return "inductor" if device.type == "cuda" else "aot_eager"


def test_update_compiles_into_one_graph_for_every_spectrum(device):
    def run_step(spectrum, inputs, failed):
        values = inputs * 2
        spectrum.update({"a": values}, failed, channel_axis=-1, mask=inputs[..., 0] > 0)
        return values.relu_().sum()

    compiled = torch.compile(run_step, fullgraph=True, backend=get_compiler(device))
    first, expected = Spectrum(threshold=-0.5), Spectrum(threshold=-0.5)
    second = copy.deepcopy(first)
    for index, (inputs, failed) in enumerate(make_batches(device)):
        inputs.requires_grad_()
        run_step(expected, inputs, failed)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            for spectrum in (first, second):
                compiled(spectrum, inputs, failed).backward()
    assert_spectra_equal(first, expected)
    assert_spectra_equal(second, expected)


def test_recorder_attaches_to_a_model_that_was_already_compiled(device):
    model, batches = Network().to(device), make_batches(device)
    compiled = torch.compile(model, fullgraph=True, backend=get_compiler(device))
    compiled(batches[0][0])
    for _ in range(2):
        actual, expected = Spectrum("channel"), Spectrum("channel")
        with actual.attach(compiled, LAYERS, channel_axis=-1) as recorder:
            for inputs, failed in batches:
                compiled(inputs).sum().backward()
                recorder.update(failed)
                expected.update(compute_activations(model, inputs), failed, -1)
        assert_spectra_equal(actual, expected)
    compiled(batches[0][0])
    with pytest.raises(InputError, match="no complete forward pass"):
        recorder.update(batches[0][1])


def test_recorder_updates_inside_a_compiled_step_under_autocast(device):
    model, actual, expected = Network().to(device), Spectrum(), Spectrum()

    @torch.compile(fullgraph=True, backend=get_compiler(device))
    def run_step(inputs, failed):
        outputs = model(inputs)
        recorder.update(failed)
        return outputs

    with actual.attach(model, "first") as recorder, torch.autocast(device.type), torch.no_grad():
        for inputs, failed in make_batches(device):
            run_step(inputs, failed)
            expected.update({"first": model.first(inputs)}, failed)
    assert_spectra_equal(actual, expected)


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_an_attached_model_runs_on_its_own_weights_and_records_nothing(copy_model):
    model, actual, expected = Network(), Spectrum(), Spectrum()
    (inputs, failed), (other_inputs, _) = make_batches("cpu", 2)
    with actual.attach(model, LAYERS, -1) as recorder:
        model(inputs)
        copied = copy_model(model)
        for parameter in copied.second.parameters():
            nn.init.zeros_(parameter)
        assert not copied(other_inputs).any()
        recorder.update(failed)
    expected.update(compute_activations(model, inputs), failed, -1)
    assert_spectra_equal(actual, expected)
    assert b"Spectrum" not in pickle.dumps(copied)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_recorder_counts_the_nested_tensors_of_a_transformer_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    (inputs, failed), actual, expected = make_batches("cpu", 1)[0], Spectrum(), Spectrum()
    # No input fills the last position, so the nested tensor is shorter than the mask.
    mask = torch.arange(5) < torch.arange(8)[:, None] % 4 + 1
    with actual.attach(model, "layers.0", -1) as recorder:
        model(inputs, src_key_padding_mask=~mask)
        with pytest.raises(InputError, match="nested tensor: pass a `mask`"):
            recorder.update(failed)
        recorder.update(failed, mask=mask)
    outputs = model.layers[0](inputs, src_key_padding_mask=~mask)
    expected.update({"layers.0": outputs}, failed, -1, mask=mask)
    for counts in ("active", "total"):
        assert torch.equal(
            *(getattr(each.get_group_counts("layers.0"), counts) for each in (actual, expected))
        )


def test_recorder_names_its_only_layer_if_that_is_not_executed():
    model, ((inputs, failed),) = Network(), make_batches("cpu", 1)
    with Spectrum().attach(model, "unused") as recorder:
        model(inputs)
        with pytest.raises(InputError, match="'unused' was not executed"):
            recorder.update(failed)


def test_attach_refuses_data_parallel_on_several_devices():
    model = nn.DataParallel(Network())
    model.device_ids = [0, 1]
    with pytest.raises(InputError, match="DataParallel on 2 devices"):
        Spectrum().attach(model, "first")


def test_attach_refuses_a_model_that_onnx_runtime_runs(tmp_path):
    model = dnnfl.load_model(save_text_model(tmp_path / "m.onnx", "y = Relu(x)"))
    with pytest.raises(InputError, match="an ONNX model, since a call of it runs no modules"):
        Spectrum().attach(model, "*")


@pytest.mark.parametrize("layer", ["0", "0.linear1", "0.self_attn"])
def test_sequence_first_transformer_counts_like_a_batch_first_one(layer):
    """The length equals the batch size, so no shape reveals which dimension is the batch."""
    inputs, failed, spectra = torch.randn(5, 5, 8), torch.arange(5) < 2, []
    for batch_first in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=batch_first))
        spectra.append(Spectrum())
        with spectra[-1].attach(model, layer, channel_axis=-1) as recorder:
            model(inputs if batch_first else inputs.transpose(0, 1))
            recorder.update(failed)
    assert_spectra_equal(*spectra)


def test_packed_sequences_count_like_padded_ones_with_a_mask():
    model, inputs = nn.Sequential(nn.LSTM(3, 4)), torch.randn(5, 6, 3)
    lengths, failed = torch.tensor([2, 5, 1, 3, 4, 2]), torch.arange(6) < 2
    packed = nn.utils.rnn.pack_padded_sequence(inputs, lengths, enforce_sorted=False)
    mask, actual, expected = torch.arange(5) < lengths[:, None], Spectrum(), Spectrum()
    with actual.attach(model, "0", channel_axis=-1) as recorder:
        model(packed)
        recorder.update(failed, mask=mask)
    expected.update({"0": model(inputs)[0].transpose(0, 1)}, failed, -1, mask=mask)
    assert_spectra_equal(actual, expected)
