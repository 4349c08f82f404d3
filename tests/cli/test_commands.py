import csv
import html
import json
import re
import shlex
import shutil
import sys

import pytest
import torch

import dnnfl_fast as dnnfl
from dnnfl_fast.cli import main
from dnnfl_fast.diagnosis import rank_spectrum
from tests import networks

MODEL = f"{networks.__file__}:build_resnet"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


def test_localize_agrees_with_python_in_every_format(run, image_directory, tmp_path, device):
    command = "localize", MODEL, image_directory, "--method", "jaccard", "--device", device
    status, output, _ = run(*command, "--json", "--out", tmp_path)
    expected = dnnfl.localize(
        networks.build_resnet(), image_directory, method="jaccard", device=device
    )
    record, best = json.loads(output), expected.suspects[0]
    assert (status, record["verdict"], record["skipped"]) == (0, "ranked", [])
    assert (record["passed"], record["failed"]) == (expected.passed, expected.failed)
    assert [(s["layer"], tuple(s["index"]), s["score"]) for s in record["suspects"]] == [
        (s.layer, s.index, s.score) for s in expected.suspects
    ]
    assert json.loads((tmp_path / "result.json").read_text()) == record
    row = next(csv.DictReader((tmp_path / "suspects.csv").read_text().splitlines()))
    assert (row["layer"], int(row["index"]), float(row["score"])) == (
        best.layer,
        *best.index,
        best.score,
    )
    table = run(*command)[1]
    assert f"{best.score:.6g}" in table and "a guess" in table and "cat=0" in table


def test_page_includes_command_line(image_directory, tmp_path, monkeypatch):
    words = ["localize", MODEL, str(image_directory), "--out", str(tmp_path / "a b")]
    monkeypatch.setattr(sys, "argv", ["/somewhere/dnnfl", *words])
    assert main() == 0
    page = (tmp_path / "a b/report.html").read_text("utf-8")
    assert shlex.split(html.unescape(re.search("<pre>(.*)</pre>", page)[1])) == ["dnnfl", *words]
    assert "cat predicted as" in page and "<img" in page


def test_merged_page_uses_the_totals_of_each_position(run, tmp_path):
    spectrum = dnnfl.Spectrum()
    tokens = torch.tensor([[1.0, 1], [1, 0], [0, 0], [0, 1]])[..., None]
    mask = torch.tensor([[1, 1], [1, 0], [1, 0], [1, 0]])
    spectrum.update({"tokens": tokens}, torch.arange(4) == 0, -1, mask=mask)
    spectrum.save(tmp_path / "tokens.safetensors")
    assert run("merge", tmp_path / "tokens.safetensors", "--out", tmp_path / "merged")[0] == 0
    page = (tmp_path / "merged/report.html").read_text("utf-8")
    rows = [re.findall(r">([\d.]+%)<", row) for row in page.split("<tr")]
    assert [rates for rates in rows if rates] == [["100.0%"], ["100.0%", "33.3%"]]


def test_merge_refers_spectra_with_groups_to_python(run, tmp_path):
    spectrum = dnnfl.Spectrum(groups=3)
    spectrum.update({"features": torch.ones(3, 2)}, torch.arange(3))
    spectrum.save(tmp_path / "groups.safetensors")
    status, _, error = run("merge", tmp_path / "groups.safetensors")
    assert status == 2 and "groups.safetensors has groups" in error and "in Python" in error


def test_merge_adds_shards_and_rejects_incompatible_spectra(run, image_directory, tmp_path):
    def part(name, folder, *options):
        command = (
            "localize",
            MODEL,
            folder,
            "--method",
            "ochiai",
            "--oracle",
            "rotate",
            "--device",
            "cpu",
        )
        assert run(*command, *options, "--out", tmp_path / name)[0] == 0
        return tmp_path / name

    parts = [part(name, image_directory / name) for name in ("cat", "dog", "eel")]
    status, output, _ = run("merge", *parts, "--json")
    whole = json.loads((part("whole", image_directory) / "result.json").read_text())
    assert (status, json.loads(output)["suspects"]) == (0, whole["suspects"])
    # Only the whole folder has subfolders to name its classes.
    counts = [
        [c["failures"] for c in result["confusions"]] for result in (json.loads(output), whole)
    ]
    assert counts[0] == counts[1] != []
    assert run("merge", *parts, "--out", tmp_path / "sum")[0] == 0
    page = (tmp_path / "sum/report.html").read_text("utf-8")
    assert whole["suspects"][0]["layer"] in page and "<img" not in page
    torch.save(networks.Residual().state_dict(), tmp_path / "other.pt")
    for options, what in [
        (["--weights", tmp_path / "other.pt"], "models"),
        (["--layers", "stem"], "layers"),
        (["--oracle", "shrink"], "oracles"),
        (["--mean", "0.5"], "preprocessing"),
    ]:
        status, _, errors = run(
            "merge", parts[0], part("stranger", image_directory / "dog", *options)
        )
        assert status == 2 and f"different {what}" in errors
    assert run("merge", parts[0], parts[0])[0] == 2
    assert run("merge", *parts, "--out", parts[0])[0] == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["resnet5O", "DATA"], "resnet5O"),
        (["torchvision:resnet19", "DATA"], "resnet18"),
        (["missing.py:build", "DATA"], "missing.py"),
        ([f"{MODEL}x", "DATA"], "build_resnetx"),
        ([MODEL, "nowhere"], "nowhere"),
        ([MODEL, "DATA", "--weights", "absent.pt"], "absent.pt"),
        ([MODEL, "DATA", "--weights", __file__], "test_commands.py"),
        ([MODEL, "DATA", "--method", "ochai"], "ochai"),
        ([MODEL, "DATA", "--layers", "stm"], "stem"),
        ([MODEL, "DATA", "--device", "tpu"], "tpu"),
        ([MODEL, "DATA", "--std", "0"], "positive std"),
        ([MODEL, "DATA", "--crop", "0"], "at least 1"),
        ([MODEL, "DATA", "--resume"], "--out"),
        ([MODEL, "DATA", "--out", __file__], "test_commands.py"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_2(run, image_directory, arguments, cause):
    status, output, errors = run(
        "localize", *(image_directory if a == "DATA" else a for a in arguments)
    )
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors


def test_class_list_with_windows_encoding_is_read(run, image_directory, tmp_path):
    (tmp_path / "classes.txt").write_bytes("eel\r\ndog \r\n\r\ncat\r\n".encode("utf-8-sig"))
    output = run("localize", MODEL, image_directory, "--classes", tmp_path / "classes.txt")[1]
    assert "cat=2, dog=1, eel=0" in output


def test_names_are_escaped_and_json_is_valid(tmp_path, capsys):
    name = "=cmd|[bold]\x1b[2J"
    spectrum = dnnfl.Spectrum()
    spectrum.update({name: torch.tensor([[1.0], [0.0]])}, [True, False])
    result = rank_spectrum(spectrum, "dstar", 1, {})
    result.report().show()
    assert "=cmd|[bold]\\x1b[2J" in capsys.readouterr().out
    result.write(tmp_path)
    assert (tmp_path / "suspects.csv").read_text().splitlines()[1].startswith("'=cmd")
    record = json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
    assert (record["suspects"][0]["layer"], record["suspects"][0]["score"]) == (
        name,
        sys.float_info.max,
    )


def test_unreadable_file_is_listed(run, image_directory, tmp_path):
    root = shutil.copytree(image_directory, tmp_path / "copy")
    (root / "cat/empty.jpg").touch()
    (entry,) = json.loads(run("localize", MODEL, root, "--json")[1])["skipped"]
    assert entry["path"].endswith("empty.jpg")


def test_doctor_reports_selected_backend(run, monkeypatch):
    monkeypatch.setenv("DNNFL_BACKEND", "numba")
    status, output, _ = run("doctor", "--json")
    assert (status, json.loads(output)["cpu"]) == (0, "numba kernels: self-test passed")


def test_demo_localizes_injected_fault(run):
    status, output, errors = run("demo", "--json")
    assert status == 0
    record = json.loads(output)
    best = record["suspects"][0]
    assert record["verdict"] == "localized"
    assert [suspect for suspect in record["suspects"] if suspect["confirmed"]] == [best]
    assert f"Negated channel {best['index'][0]} of {best['layer']}" in errors
