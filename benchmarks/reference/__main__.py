"""Measure how often `localize` with a reference blames the location of a porting fault.

DNNFL_DATA=... python -m benchmarks.reference [--held-out] [PATTERN]
"""

import argparse
import importlib
import json
import re
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import dnnfl_fast as dnnfl
from benchmarks.reference.architectures import PRETRAINED, call_model
from benchmarks.reference.cases import Case, Port


def grade_result(result: dnnfl.Localization, patterns: list[str]) -> str:
    """Return `correct`, `incomplete`, `missed` or `wrong`; for a healthy copy `healthy` or `wrong`.

    `correct` requires `localized`, a confirmed suspect for each of `patterns`, and no other.
    """
    if result.verdict in ("inputs", "labels"):
        return "wrong"
    if result.verdict != "localized":
        return "missed" if patterns else "healthy"
    names = {s.layer for index, s in enumerate(result.suspects) if s.confirmed or index == 0}
    matches = [{name for name in names if re.fullmatch(pattern, name)} for pattern in patterns]
    if not names or names.difference(*matches):
        return "wrong"
    return "correct" if all(matches) else "incomplete"


def diagnose_case(case: Case, seed: int) -> dict[str, Any]:
    port, patterns = case.build_port(seed)
    record = {"case": case.name, "expected": patterns}
    start = time.process_time()
    try:
        result = dnnfl.localize(port.model, port.inputs, reference=port.reference, **port.options)
    except Exception:
        return record | {"grade": "error", "summary": traceback.format_exc(-3)}
    record |= {
        "grade": grade_result(result, patterns),
        "verdict": result.verdict,
        "first": [suspect.layer for suspect in result.suspects[:1]],
        "confirmed": list(dict.fromkeys(s.layer for s in result.suspects if s.confirmed)),
        "summary": result.summary,
        "cpu_seconds": round(time.process_time() - start, 1),
    }
    if case.cause:
        text = " ".join([result.summary, *(suspect.evidence for suspect in result.suspects[:1])])
        for name in sorted((suspect.layer for suspect in result.suspects), key=len, reverse=True):
            text = text.replace(name, "")
        record["names_cause"] = record["grade"] == "correct" and bool(
            re.search(case.cause, text, re.IGNORECASE)
        )
    return record


@torch.no_grad()
def measure_output_error(port: Port) -> float:
    """Return the largest relative error among the outputs, from one stock pass of each model."""

    def compute_outputs(model: torch.nn.Module) -> list[torch.Tensor]:
        dtype = next(model.parameters()).dtype
        inputs = tree_map_only(
            torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, port.inputs
        )
        return [t.double() for t in tree_leaves(call_model(model, inputs)) if torch.is_tensor(t)]

    pairs = zip(compute_outputs(port.model), compute_outputs(port.reference), strict=True)
    return max(
        float((actual - expected).norm() / expected.norm().clamp(min=1e-12))
        if actual.shape == expected.shape
        else torch.inf
        for actual, expected in pairs
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="selects KIND/ARCHITECTURE names")
    parser.add_argument("--held-out", action="store_true", help="run the held-out kinds")
    parser.add_argument("--no-pretrained", action="store_true", help="run only the tiny models")
    parser.add_argument("--check", action="store_true", help="only print each output error")
    parser.add_argument("--out", type=Path, help="append a line of JSON for each case")
    arguments = parser.parse_args()
    split, seed = ("held_out", 100) if arguments.held_out else ("development", 0)
    cases = importlib.import_module(f"benchmarks.reference.{split}").CASES
    records = []
    for case in sorted(cases, key=lambda case: case.architecture in PRETRAINED):
        is_excluded = arguments.no_pretrained and case.architecture in PRETRAINED
        if is_excluded or not re.search(arguments.pattern, case.name):
            continue
        if arguments.check:
            print(f"{case.name}: {measure_output_error(case.build_port(seed)[0]):.2g}", flush=True)
            continue
        records.append(record := diagnose_case(case, seed))
        is_expected = record["grade"] in ("correct", "healthy") and record.get("names_cause", True)
        print(record["grade"], case.name, "" if is_expected else record, flush=True)
        if arguments.out:
            with arguments.out.open("a") as file:
                print(json.dumps(record), file=file)
    for title, is_faulty in (("faults", True), ("healthy copies", False)):
        grades = Counter(r["grade"] for r in records if bool(r["expected"]) == is_faulty)
        print(f"{grades.total()} {title}: {dict(grades)}")
    causes = [record["names_cause"] for record in records if "names_cause" in record]
    print(f"cause named: {sum(causes)} of {len(causes)}")


if __name__ == "__main__":
    main()
