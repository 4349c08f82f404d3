"""A localization's report, checked against plain torch."""

import copy
import json
import pickle
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dnnfl_fast as dnnfl
from dnnfl_fast.harness import failures
from dnnfl_fast.report.page import Bars, Gallery, Table
from dnnfl_fast.spectra import confusions
from tests import networks


@pytest.fixture
def data():
    coarse = torch.rand(90, 3, 2, 2)
    return nn.functional.interpolate(coarse, size=16) * 4 - 2, torch.randint(3, (90,))


def predict_classes(model, inputs):
    with torch.no_grad():
        return model(inputs).argmax(1).tolist()


def count_confusions(oracle, expected, predicted):
    return Counter((oracle, a, b) for a, b in zip(expected, predicted, strict=True) if a != b)


def list_blocks(result, kind):
    sections = result.report().page().sections
    return [block for section in sections for block in section.blocks if isinstance(block, kind)]


def list_example_names(result):
    return [
        [example.name for example in examples] for _, examples in result.details.suspect_examples
    ]


def test_failures_are_grouped_under_every_oracle(data, device):
    model, reference, (inputs, labels) = (
        networks.build_resnet(),
        networks.build_resnet(width=4),
        data,
    )
    predicted = predict_classes(model, inputs)
    expected = (
        count_confusions("labels", labels.tolist(), predicted)
        + count_confusions("reference", predict_classes(reference, inputs), predicted)
        + count_confusions("rotate", predicted, predict_classes(model, inputs.rot90(1, (2, 3))))
    )
    options = {"oracle": "labels,reference,rotate", "reference": reference, "device": device}
    result = dnnfl.localize(
        model, data, method="ochiai", task="classification", batch_size=7, **options
    )
    assert result.spectrum.confusions.counts == expected
    assert {oracle for oracle, *_ in expected} == {"labels", "reference", "rotate"}
    largest = result.report().record["confusions"][0]
    assert largest["failures"] == max(expected.values())


@pytest.mark.parametrize("unit", ["channel", "element"])
def test_suspect_examples_are_failures_with_highest_activity(data, unit, device):
    model, (inputs, labels) = networks.build_resnet(), data
    options = {"method": "tarantula", "unit": unit, "normalize": (0.5, 0.25), "device": device}
    result = dnnfl.localize(model, data, **options)
    suspect, examples = result.details.suspect_examples[0]
    outputs, activations = networks.capture_activations(model, inputs, [suspect.layer])
    failed, values = outputs.argmax(1) != labels, activations[suspect.layer]
    active = (values[:, *suspect.index] > 0).reshape(90, -1).float().mean(1)
    positions = [int(example.name) for example in examples]
    assert suspect == result.suspects[0] and positions and failed[positions].all()
    assert active[positions].tolist() == active[failed].topk(len(positions)).values.tolist()
    for index, example in zip(positions, examples, strict=True):
        channel = values[index, suspect.index[0]] - values[index, suspect.index[0]].min()
        assert torch.allclose(example.heatmaps[0], channel / channel.max(), atol=1e-3)
        assert (example.images[0] - 255 * (0.5 + 0.25 * inputs[index])).abs().max() <= 0.51
    if unit == "element":
        assert example.point == tuple((index + 0.5) / 16 for index in suspect.index[1:])


@pytest.mark.parametrize("method", ["dstar", "deep-sbfl", "deep-sbfl-backward"])
@pytest.mark.parametrize("unit", ["channel", "layer"])
def test_the_chart_peaks_at_the_first_suspect(data, method, unit):
    result = dnnfl.localize(networks.build_resnet(), data, method=method, unit=unit)
    (bars,), best = list_blocks(result, Bars), result.suspects[0]
    assert list(bars.labels) == result.spectrum.layers
    assert [bars.labels[index] for index in bars.marked] == [best.layer]
    assert max(bars.values) == bars.values[bars.marked[0]] == pytest.approx(best.score)
    assert list_blocks(result, Gallery)


def test_reference_report_names_fault_and_fixed_failures(data):
    reference = networks.build_resnet()
    model = copy.deepcopy(reference)
    with torch.no_grad():
        model.blocks[0].conv2.weight[3] *= -20
    result = dnnfl.localize(model, data[0], reference=reference)
    page, ((_, examples),) = result.report().page(), result.details.suspect_examples
    assert page.summary.startswith("The fault is in channel 3 of blocks.0.conv2: its weight")
    assert "`dnnfl repair` on the same model, data and reference" in page.advice
    assert examples and all(example.is_fixed for example in examples)


def test_failure_sample_is_bounded_and_independent_of_data_source(data, monkeypatch):
    monkeypatch.setattr(failures, "_MAX_BYTE_COUNT", 10 * data[0][0].nbytes)
    loader, model = DataLoader(TensorDataset(*data), 13), networks.build_resnet()
    results = [dnnfl.localize(model, d, method="ochiai") for d in (data, loader, iter(loader))]
    assert [result.details.examined_count for result in results] == [10] * 3
    assert list_example_names(results[0]) and list_example_names(results[0]) == list_example_names(
        results[1]
    ) == list_example_names(results[2])


def test_page_reports_truncated_confusions(data, monkeypatch):
    monkeypatch.setattr(confusions, "_MAX_GROUP_COUNT", 2)
    result = dnnfl.localize(networks.build_resnet(), data, method="ochiai")
    ((_, count),) = result.spectrum.confusions.counts.items()
    assert f"cover {count} of them" in result._repr_html_()


def test_without_pictures_no_input_is_kept(data):
    result = dnnfl.localize(networks.build_resnet(), data, method="ochiai", pictures=False)
    assert not (result.details.suspect_examples or result.details.examples)
    assert "base64" not in result._repr_html_() and result.report().record["confusions"]


def test_inputs_that_are_not_images_are_listed():
    def too_large(inputs, outputs, labels):
        return outputs[:, 0] > outputs[:, 0].median()

    model, inputs = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 1)), torch.randn(40, 5)
    result = dnnfl.localize(model, inputs, method="ochiai", oracle=too_large)
    listed = list_blocks(result, Table)[0]
    assert not list_blocks(result, Gallery) and listed.rows
    for name, failure, output in listed.rows:
        index = int(name.removeprefix("input "))
        assert failure == "fails too_large" and too_large(inputs, model(inputs), None)[index]
        assert output == pytest.approx(model[:2](inputs)[index, *result.suspects[0].index].item())


def test_nan_runs_are_not_counted_as_failures(data):
    inputs, labels = data
    inputs[:30] = torch.nan
    result = dnnfl.localize(networks.build_resnet(), data, method="ochiai")
    expected = count_confusions(
        "labels", labels[30:].tolist(), predict_classes(networks.build_resnet(), inputs[30:])
    )
    assert result.spectrum.confusions.counts == expected
    assert "NaN and infinity" in result._repr_html_()


def test_a_resumed_run_counts_every_failure_once(data, tmp_path):
    def interrupt(done, total):
        if done >= 40:
            raise KeyboardInterrupt

    model = networks.build_resnet()
    options = {"method": "ochiai", "batch_size": 10, "checkpoint": tmp_path / "c.safetensors"}
    with pytest.raises(KeyboardInterrupt):
        dnnfl.localize(model, data, checkpoint_seconds=0, progress=interrupt, **options)
    result = dnnfl.localize(model, data, resume=True, **options)
    expected = count_confusions("labels", data[1].tolist(), predict_classes(model, data[0]))
    assert result.spectrum.confusions.counts == expected
    assert "resumed" in result.notes and list_blocks(result, Gallery)


def test_a_result_writes_its_files_without_its_model(data, tmp_path):
    result = pickle.loads(pickle.dumps(dnnfl.localize(networks.build_resnet(), data)))
    result.write(tmp_path / "new")
    names = {"report.html", "result.json", "spectrum.safetensors", "suspects.csv", "inputs.csv"}
    assert {path.name for path in (tmp_path / "new").iterdir()} == names
    assert json.loads((tmp_path / "new/result.json").read_text())["verdict"] == result.verdict
    assert "data:image/png" in (tmp_path / "new/report.html").read_text("utf-8")
