"""The output directory loses no foreign file, and never holds parts of two results."""

import errno
import itertools
import os
from pathlib import Path

import pytest
import torch

import dnnfl_fast as dnnfl
from dnnfl_fast import files
from dnnfl_fast.cli import main
from dnnfl_fast.report import frame
from tests.formats import subjects

MODEL = f"{subjects.__file__}:build_model"
SUBJECT = f"{MODEL} images {' '.join(subjects.RECIPE_ARGUMENTS)}"
COMMANDS = {
    "localize": f"{SUBJECT} --method ochiai",
    "merge": "spectrum.safetensors",
    "repair": f"{SUBJECT} --weights faulty.pt --suspects conv:1 --steps 30 --no-baselines",
    "mutate": f"{SUBJECT} --count 2",
    "explain": f"{SUBJECT} --steps 2 --relations rotate",
    "coverage": f"{SUBJECT} --train images",
    "prioritize": f"{SUBJECT} --train images --method dsa",
    "fuzz": f"{SUBJECT} --count 2 --queries 200 --epsilon 0.9",
    "compare": f"{SUBJECT} --against faulty.pt healthy.pt",
    "layers": SUBJECT,
    "refactor": "sources",
}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    subjects.write_images(directory / "images", range(120))
    torch.save(subjects.build_model().state_dict(), directory / "healthy.pt")
    torch.save(subjects.build_faulty_model().state_dict(), directory / "faulty.pt")
    spectrum = dnnfl.collect(subjects.build_model(), subjects.build_tensors())
    spectrum.save(directory / "spectrum.safetensors")
    (directory / "sources/math").mkdir(parents=True)
    (directory / "sources/math/Sum.java").write_text(subjects.JAVA_SOURCE)
    return directory


@pytest.fixture(autouse=True)
def working_directory(input_directory, monkeypatch):
    monkeypatch.chdir(input_directory)


def run_command(command, output_directory, *options):
    return main([command, *COMMANDS[command].split(), "--out", str(output_directory), *options])


def read_tree(directory):
    """Map each relative path to its content, or to False for a directory."""
    return {
        path.relative_to(directory): path.is_file() and path.read_bytes()
        for path in directory.rglob("*")
    }


@pytest.mark.parametrize("command", COMMANDS)
def test_each_foreign_file_is_refused_before_the_run(command, tmp_path, capsys, monkeypatch):
    assert run_command(command, tmp_path / "own") == 0
    names = [name for name, content in read_tree(tmp_path / "own").items() if content]
    assert len(names) > 2
    # Findings and repaired weights are never replaced.
    assert run_command(command, tmp_path / "own") == (2 if command in ("fuzz", "repair") else 0)
    monkeypatch.setattr(frame.Report, "write", lambda *_: pytest.fail("refused after the run"))
    for index, name in enumerate(names):
        (path := tmp_path / str(index) / name).parent.mkdir(parents=True)
        path.write_text("another tool's file")
        expected = read_tree(tmp_path / str(index))
        capsys.readouterr()
        assert run_command(command, tmp_path / str(index)) == 2
        assert name.parts[0] in capsys.readouterr().err
        assert read_tree(tmp_path / str(index)) == expected


@pytest.mark.parametrize("name", ["report.html", "suspects.csv", "spectrum.safetensors"])
def test_foreign_file_beside_an_earlier_result_is_kept(name, tmp_path):
    assert run_command("localize", tmp_path) == 0
    (tmp_path / name).write_text("another tool's file")
    expected = read_tree(tmp_path)
    assert run_command("localize", tmp_path) == 2
    assert read_tree(tmp_path) == expected


@pytest.mark.parametrize("command", ["localize", "repair", "fuzz", "refactor"])
def test_full_disk_leaves_the_directory_unchanged(command, tmp_path, capsys, monkeypatch):
    def fail_on_page(path, content):
        if path.name == "report.html":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        files.write_atomically(path, content)

    if command in ("localize", "refactor"):
        assert (
            run_command(command, tmp_path, "--seed=1" if command == "refactor" else "--top=1") == 0
        )
    expected = read_tree(tmp_path)
    monkeypatch.setattr(frame, "write_atomically", fail_on_page)
    assert run_command(command, tmp_path) == 2
    assert str(tmp_path / "report.html") in capsys.readouterr().err
    assert read_tree(tmp_path) == expected


@pytest.mark.parametrize("failing_call", range(5))
def test_interrupted_commit_is_rolled_back_and_never_mixed(failing_call, tmp_path, monkeypatch):
    for name in ("index", "table"):
        (tmp_path / name).write_text("old")
    expected, rename, calls = read_tree(tmp_path), Path.rename, itertools.count()

    def interrupt_rename(source, target):
        rename(source, target)
        visible = {path.name: path.read_text() for path in tmp_path.iterdir() if path.is_file()}
        assert len(set(visible.values())) <= 1 and (not visible or "index" in visible)
        if next(calls) == failing_call:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupt_rename)
    with pytest.raises(KeyboardInterrupt), files.stage_files(tmp_path, "index") as staging:
        (staging / "nested").mkdir()
        for name in ("index", "table", "nested/image"):
            (staging / name).write_text("new")
    assert read_tree(tmp_path) == expected


def test_python_replaces_only_a_result_of_the_same_analysis(tmp_path):
    model, data = subjects.build_model(), subjects.build_tensors()
    for top in (1, 2):
        (result := dnnfl.localize(model, data, method="ochiai", top=top)).write(tmp_path)
        assert len((tmp_path / "suspects.csv").read_text().splitlines()) == top + 1
    expected = read_tree(tmp_path)
    with pytest.raises(dnnfl.InputError, match="result of `localize`"):
        dnnfl.coverage(model, data).write(tmp_path)
    assert read_tree(tmp_path) == expected
    (tmp_path / "report.html").write_text("another tool's file")
    with pytest.raises(dnnfl.InputError, match=r"report\.html exists"):
        result.write(tmp_path)
    assert (tmp_path / "report.html").read_text() == "another tool's file"


@pytest.mark.parametrize("options", [[], ["--no-pictures"]])
def test_output_message_states_whether_page_embeds_images(options, tmp_path, capsys):
    assert run_command("localize", tmp_path, *options) == 0
    announcement = capsys.readouterr().out.splitlines()[-1]
    has_images = "data:image/" in (tmp_path / "report.html").read_text("utf-8")
    assert ("your images" in announcement) == has_images == (not options)


def test_internal_error_exits_with_70_and_a_traceback(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(frame.Report, "show", lambda _: {}["missing"])
    assert run_command("layers", tmp_path) == 70
    error_output = capsys.readouterr().err
    assert "KeyError: 'missing'" in error_output and "internal error" in error_output
