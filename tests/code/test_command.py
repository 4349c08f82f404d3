import json
from pathlib import Path

import pytest

from dnnfl_fast import code
from dnnfl_fast.cli import main
from tests.code.models import SOURCES

pytest.importorskip("tree_sitter_java")
MODEL = f"{Path(__file__).with_name('models.py')}:Namer"


@pytest.fixture
def source_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("src/deep").mkdir(parents=True)
    for n, source in enumerate(SOURCES[:8]):
        Path(f"src/deep/A{n}.java").write_bytes(f"// é\r\n{source}\r\n".encode())
    return Path("src")


def read_java_files(source_directory):
    return {
        p.relative_to(source_directory).as_posix(): p.read_bytes()
        for p in source_directory.rglob("*.java")
    }


def test_single_file_variant_is_printed(source_directory, capsysbinary):
    assert main(["refactor", "src/deep/A1.java", "--times", "3", "--seed", "4"]) == 0
    original = read_java_files(source_directory)["deep/A1.java"].decode()
    assert capsysbinary.readouterr().out.decode() == code.refactor(original, 3, 4)


def test_directory_is_mirrored_with_a_report(source_directory, capsys):
    before = read_java_files(source_directory)
    assert main(["refactor", "src", "--out", "out", "--operators", "add_local"]) == 0
    assert "Refactored 8 of 8 sources." in capsys.readouterr().out
    rows = json.loads(Path("out/result.json").read_text())["variants"]
    assert read_java_files(Path("out")) == {row["name"]: row["source"].encode() for row in rows}
    assert read_java_files(Path("out")).keys() == before.keys()
    assert read_java_files(source_directory) == before
    assert "deep/A7.java" in Path("out/report.html").read_text("utf-8")
    Path("src/._A0.java").write_bytes(b"\0\xff")
    assert main(["refactor", "src", "--out", "out"]) == 0


def test_unparsable_file_is_copied_and_listed(source_directory, capsys):
    Path("src/Bad.java").write_text("class Z {\n int a = ;\n}")
    Path("src/Latin.java").write_bytes("// é".encode("latin-1"))
    for _ in range(2):
        assert main(["refactor", "src", "--out", "out", "--json"]) == 0
        bad, latin = json.loads(capsys.readouterr().out)["skipped"]
    assert bad["reason"].startswith("line 2") and "UTF-8" in latin["reason"]
    same = read_java_files(source_directory).items() & read_java_files(Path("out")).items()
    assert dict(same).keys() == {"Bad.java", "Latin.java"} == {bad["path"], latin["path"]}


def test_edited_variant_is_not_overwritten(source_directory, capsys):
    assert main(["refactor", "src", "--out", "out"]) == 0
    Path("out/deep/A3.java").write_text("class Mine {}")
    assert main(["refactor", "src", "--out", "out"]) == 2
    assert Path("out/deep/A3.java").read_text() == "class Mine {}"


def test_model_is_tested_by_k_time_mutation_or_guided_search(source_directory, capsys):
    assert main(["refactor", "src", "--model", MODEL, "--fail-on", "unstable"]) == 1
    assert "of 8 predictions changed" in capsys.readouterr().out
    assert (
        main(["refactor", "src", "--model", MODEL, "--generations", "9", "--json", "--out", "o"])
        == 0
    )
    record = json.loads(capsys.readouterr().out)
    assert len(record["history"]) == 10
    assert record["history"][-1] == pytest.approx(sum(v["fitness"] for v in record["variants"]) / 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("src", "--out DIR or --json"),
        ("src --out src", "mix the variants"),
        ("src --out src/variants", "mix the variants"),
        ("src/deep/A1.java --out src/deep", "mix the variants"),
        ("latin.java --out other", "is not a variant"),
        ("src --json --generations 3", "needs --model"),
        ("missing.java", "No such file"),
        ("latin.java", "not UTF-8"),
        ("src --json --fail-on unstable", "needs --model"),
        ("src/deep/Z.java --out out", "Z.java: line 2: not valid Java"),
        ("escaped.java", "line 2: \\u000a can hide code"),
        ("src --out mine", "not written by dnnfl refactor"),
    ],
)
def test_invalid_arguments_print_one_line_and_change_no_file(
    source_directory, capsys, arguments, message
):
    Path("latin.java").write_bytes("// é".encode("latin-1"))
    Path("src/deep/Z.java").write_text("class Z {\n int a = ;\n}")
    Path("escaped.java").write_text("void f() {\n// \\u000a g();\n}")
    Path("mine").mkdir()
    Path("mine/result.json").write_text("[]")
    Path("other").mkdir()
    Path("other/latin.java").write_text("class Mine {}")
    before = read_java_files(Path())
    assert main(["refactor", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert read_java_files(Path()) == before
