"""Every command accepts the same irregular inputs, and rejects the same invalid ones."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from dnnfl_fast.cli import main
from tests import networks

# Each command's arguments, and the result keys that must not depend on the input format.
COMMANDS = {
    "localize": ("", "failed suspects confusions"),
    "repair": ("--suspects head --steps 2 --no-baselines", "before outcome"),
    "mutate": ("--count 3", "correct mutants"),
    "explain": ("--steps 2 --relations rotate", "relations"),
    "coverage": ("", "inputs criteria"),
    "prioritize": ("", "errors apfd"),
    "fuzz": ("--queries 8", "queries left_out"),
    "compare": ("--against a.pt b.pt", "disputed agreement"),
    "layers": ("", "layers"),
}
CLASSES = ["-1+<script>é", "=[red]\x1b[31m", "@dog"]
MODEL = f"{networks.__file__}:build_resnet"


class DictOutputModel(networks.Residual):
    def forward(self, x):
        print("output from forward")
        return {"features": x.flatten(1), "logits": super().forward(x)}


class RaisingModel(networks.Residual):
    def forward(self, x):
        raise NameError("undefined name in forward")


def build_wrapped_model():
    return nn.DataParallel(DictOutputModel())


@pytest.fixture(scope="module")
def data_directory(image_directory, tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    originals = [
        file
        for directory in sorted(image_directory.iterdir())
        for file in sorted(directory.iterdir())[:8]
    ]
    rows = ["Bild;Tier", ";"]
    for directory in ("flat/.ipynb_checkpoints", *(f"clean/{name}" for name in CLASSES)):
        (root / directory).mkdir(parents=True)
    for index, file in enumerate(originals):
        shutil.copy(file, root / "clean" / CLASSES[index // 8])
        Image.open(file).convert("RGBA").save(root / f"flat/=<script>{index:02}.JPEG", "PNG")
        rows.insert(2, f"=<SCRIPT>{index:02}; {CLASSES[index // 8]} ")
    for name in ("._x.jpg", "empty.png", "photo.heic"):
        (root / "flat" / name).touch()
        rows.append(f"{name};{CLASSES[0]}")
    (root / "t.csv").write_text("\r\n".join(rows), "utf-8-sig")
    (root / "classes.txt").write_text("\n".join(CLASSES), "utf-8")
    images = np.stack([Image.open(file) for file in originals])
    np.savez(root / "d.npz", x=images, y=np.arange(24, dtype=np.uint16) // 8)
    state = networks.build_resnet().state_dict()
    torch.save({"state_dict": {f"_orig_mod.{k}": v for k, v in state.items()}}, root / "w.pt")
    for name in "ab":
        torch.save(state | {"head.bias": state["head.bias"].roll(1)}, root / f"{name}.pt")
    return root


@pytest.fixture(params=COMMANDS)
def command(request, data_directory, monkeypatch):
    monkeypatch.chdir(data_directory)
    return request.param


def test_irregular_inputs_give_same_result_as_regular_inputs(command, tmp_path, capsys):
    command_options, compared_keys = (part.split() for part in COMMANDS[command])

    def run_command(name, model, data):
        output_options = ["--out", str(tmp_path / name), "--json"]
        assert main([command, model, *data.split(), *command_options, *output_options]) == 0
        record = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
        return [record[key] for key in compared_keys], record

    expected, _ = run_command("clean", MODEL, "clean")
    assert run_command("arrays", MODEL, "d.npz --classes classes.txt")[0] == expected
    actual, record = run_command(
        "table", f"{__file__}:build_wrapped_model", "flat --labels t.csv --weights w.pt"
    )
    assert actual == expected
    if command != "layers":
        assert [Path(entry["path"]).name for entry in record["skipped"]] == [
            "empty.png",
            "photo.heic",
        ]
    page = (tmp_path / "table/report.html").read_text("utf-8")
    assert not any(text in page for text in ("+<script>", "=<script>", "\x1b"))
    for table in tmp_path.glob("*/*.csv"):
        cells = [cell for row in csv.reader(table.read_text("utf-8").splitlines()) for cell in row]
        assert not any(cell.startswith(("=", "@", "-1+")) for cell in cells)


@pytest.mark.parametrize(
    ("model", "data", "cause"),
    [
        (f"{__file__}:RaisingModel", "clean", "undefined name in forward"),
        (MODEL, "flat/.ipynb_checkpoints", "no images"),
        (MODEL, "clean --weights t.csv", "not a readable checkpoint"),
        (MODEL, "clean --mean 124 116 104", "divide mean and std by 255"),
        (MODEL, "clean --label-column Tier", "needs --labels"),
    ],
    ids=["model", "directory", "weights", "mean", "column"],
)
def test_invalid_input_prints_one_line_and_exits_with_2(
    command, model, data, cause, tmp_path, capsys
):
    command_options = COMMANDS[command][0].split()
    assert main([command, model, *data.split(), *command_options, "--out", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize("command", ["localize", "explain", "prioritize", "fuzz", "compare"])
def test_no_pictures_omits_images_from_page(command, data_directory, monkeypatch, tmp_path):
    monkeypatch.chdir(data_directory)
    command_options = (
        COMMANDS[command][0].replace("--queries 8", "--queries 40 --epsilon 0.9").split()
    )
    if command == "compare":
        state = networks.build_resnet().state_dict()
        torch.save(state | {"head.weight": -state["head.weight"]}, tmp_path / "negated.pt")
        command_options.append(str(tmp_path / "negated.pt"))
    for name, extra in {"with": [], "without": ["--no-pictures"]}.items():
        assert (
            main([command, MODEL, "clean", *command_options, "--out", str(tmp_path / name), *extra])
            == 0
        )
        assert ("data:image/" in (tmp_path / name / "report.html").read_text("utf-8")) != bool(
            extra
        )


def test_label_column_does_not_apply_to_training_directory(data_directory, monkeypatch):
    monkeypatch.chdir(data_directory)
    arguments = "flat --labels t.csv --label-column Tier --train clean"
    assert main(["coverage", MODEL, *arguments.split()]) == 0


def test_one_array_file_provides_test_and_training_data(data_directory, tmp_path, capsys):
    x, y = np.load(data_directory / "d.npz").values()
    np.savez(combined_path := str(tmp_path / "both.npz"), a=x[:6], b=y[:6], c=x[6:], d=y[6:])
    np.savez(train_path := str(tmp_path / "train.npz"), x=x[6:], y=y[6:])
    actual = []
    for train in ([combined_path, "--train-arrays", "c", "d"], [train_path]):
        arguments = [combined_path, "--arrays", "a", "b", "--train", *train, "--json"]
        assert main(["coverage", MODEL, *arguments]) == 0
        actual.append(json.loads(capsys.readouterr().out)["criteria"])
    assert actual[0] == actual[1] and "kmnc" in str(actual[0])


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "layers"])
def test_skipped_files_can_fail_any_command(command, data_directory, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(data_directory)
    options = [*COMMANDS[command][0].split(), "--fail-on", "skipped", "--out", str(tmp_path)]
    assert main([command, MODEL, "flat", "--labels", "t.csv", *options]) == 1
    assert capsys.readouterr().err == "dnnfl: gate failed: skipped\n"


def test_nan_outputs_fail_the_failures_gate(data_directory, tmp_path):
    state = networks.build_resnet().state_dict()
    torch.save(state | {"head.bias": state["head.bias"] * torch.nan}, nan := tmp_path / "nan.pt")
    arguments = ["--weights", str(nan), "--method", "ochiai", "--fail-on", "failures"]
    assert main(["localize", MODEL, str(data_directory / "clean"), *arguments]) == 1


@pytest.mark.parametrize(("threshold", "status"), [("0", 0), ("1", 1)])
def test_fail_under_applies_to_mutation_score(threshold, status, data_directory):
    arguments = [str(data_directory / "clean"), "--count", "3", "--fail-under", threshold]
    assert main(["mutate", MODEL, *arguments]) == status


def test_normalized_option_applies_to_float_arrays(data_directory, tmp_path, capsys):
    pixels = np.load(data_directory / "d.npz")["x"].transpose(0, 3, 1, 2) / np.float32(255)
    np.savez(data := str(tmp_path / "floats.npz"), x=(pixels - 0.5) / 0.25)
    command = ["localize", MODEL, data, "--oracle", "brighten", "--method", "ochiai"]
    assert main(command) == 2 and "--normalized" in capsys.readouterr().err
    assert main([*command, "--normalized", "0.5", "0.25,0.25,0.25"]) == 0


@pytest.mark.parametrize("command", ["coverage", "mutate"])
def test_fail_under_rejects_percentages(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([command, MODEL, "clean", "--fail-under", "80"])
    assert "from 0 to 1" in capsys.readouterr().err


def test_command_replaces_only_its_own_results(data_directory, tmp_path, capsys):
    arguments = [MODEL, str(data_directory / "clean"), "--out", str(tmp_path)]
    assert main(["prioritize", *arguments]) == main(["prioritize", *arguments]) == 0
    for content in ((tmp_path / "result.json").read_bytes(), b"[1, 2]", b"notes"):
        (tmp_path / "result.json").write_bytes(content)
        assert main(["coverage", *arguments]) == 2
        assert "choose another --out" in capsys.readouterr().err
        assert (tmp_path / "result.json").read_bytes() == content
