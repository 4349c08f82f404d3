"""The original and its variants are compiled and run by a real JDK, in one start of each tool."""

import shutil
import subprocess
from pathlib import Path

import pytest

from dnnfl_fast import code

pytest.importorskip("tree_sitter_java")
pytestmark = pytest.mark.skipif(not shutil.which("javac"), reason="there is no JDK on PATH")

TRAPS = Path(__file__).with_name("Traps.java").read_text("utf-8")
RUNNER = """
public class Runner {
    public static void main(String[] packages) throws Exception {
        for (String name : packages)
            System.out.println(java.net.URLEncoder.encode(
                (String) Class.forName(name + ".Traps").getMethod("run").invoke(null), "UTF-8"));
    }
}
"""
CASES = {
    **{name: {"operators": name, "times": 8, "standalone": True} for name in code.OPERATORS},
    **{f"loops_{n}": {"operators": "enhance_for", "times": 9, "seed": n} for n in (1, 2, 3)},
    **{f"mixed_{n}": {"times": 5 * n, "seed": n, "standalone": n % 2 == 0} for n in (1, 2, 3, 4)},
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("java")
    sources = {name: code.refactor(TRAPS, **options) for name, options in CASES.items()}
    sources |= {"windows": code.refactor(TRAPS.replace("\n", "\r\n"), 10), "original": TRAPS}
    (directory / "Runner.java").write_text(RUNNER)
    for name, source in sources.items():
        (directory / name).mkdir()
        (directory / name / "Traps.java").write_bytes(f"package {name}; {source}".encode())
    fast_start_option = "-XX:TieredStopAtLevel=1"
    for command in (
        [
            "javac",
            f"-J{fast_start_option}",
            "-J-XX:+UseSerialGC",
            "-encoding",
            "UTF-8",
            *directory.rglob("*.java"),
        ],
        ["java", fast_start_option, "-cp", directory, "Runner", *sources],
    ):
        process = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert process.returncode == 0, process.stderr
    return sources, dict(zip(sources, process.stdout.splitlines(), strict=True))


@pytest.mark.parametrize("name", [*CASES, "windows"])
def test_variant_has_other_text_and_the_same_results(outcomes, name):
    sources, results = outcomes
    assert sources[name] != TRAPS
    assert results[name] == results["original"]
