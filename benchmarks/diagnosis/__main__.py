"""Measure the verdicts of `localize` without a reference, on faulty and healthy classifiers.

DNNFL_DATA=... python -m benchmarks.diagnosis [--held-out] [--subjects PATTERN] [--kinds PATTERN]
"""

import argparse
import dataclasses
import functools
import importlib
import json
import re
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import dnnfl_fast as dnnfl
from benchmarks.diagnosis.cases import Expectation, Plan, build_healthy_variant, select_cases
from benchmarks.diagnosis.subjects import Subject, load_subject
from benchmarks.diagnosis.summary import Record, print_summary
from dnnfl_fast.evaluation import Case

# A split can have several plans for one subject.
_load_subject_once = functools.cache(load_subject)


def diagnose_subject(
    subject: Subject, case: Case | None, is_expected: Expectation | None = None
) -> Record:
    model = case.build(subject.model) if case else subject.model
    inputs = case.preprocess(subject.inputs) if case and case.preprocess else subject.inputs
    start = time.process_time()
    try:
        result = dnnfl.localize(model, (inputs, subject.labels), pictures=False, **subject.options)
    except Exception:
        return {"verdict": "error", "summary": traceback.format_exc(-3)}
    grades = (
        {"rank": case.compute_rank(result), "grade": case.grade_verdict(result)} if case else {}
    )
    if is_expected:
        grades["passed"] = is_expected(result, case)
    return grades | {
        "verdict": result.verdict,
        "first": [(suspect.layer, suspect.index) for suspect in result.suspects[:1]],
        "summary": result.summary,
        "cpu_seconds": round(time.process_time() - start, 1),
    }


def list_runs(plan: Plan, seed: int) -> Iterator[tuple[Record, Subject, Case | None]]:
    subject = _load_subject_once(plan.subject, seed)
    identity = {"subject": plan.subject} | ({"group": plan.group} if plan.group else {})
    for variant in plan.healthy:
        record = identity | {"kind": "healthy", "case": variant}
        yield record, build_healthy_variant(subject, variant), None
    for case, drop in select_cases(plan, subject, seed):
        record = identity | {"kind": case.operator, "case": case.name}
        yield record | {"accuracy_drop": drop and round(drop, 3)}, subject, case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held-out", action="store_true", help="run the held-out split")
    parser.add_argument("--subjects", default="", help="a pattern that selects subjects")
    parser.add_argument("--kinds", default="", help="a pattern that selects kinds, or `healthy`")
    parser.add_argument("--list", action="store_true", help="only select and print the cases")
    parser.add_argument("--out", type=Path, help="a JSON Lines file; its cases are not run again")
    arguments = parser.parse_args()
    split_name = "held_out" if arguments.held_out else "development"
    split = importlib.import_module(f"benchmarks.diagnosis.{split_name}")
    has_records = arguments.out and arguments.out.exists()
    records = list(map(json.loads, arguments.out.read_text().splitlines())) if has_records else []
    listed: list[Record] = []
    finished = {(record["subject"], record["case"]) for record in records}
    for plan in (plan for plan in split.PLANS if re.search(arguments.subjects, plan.subject)):
        selected = dataclasses.replace(
            plan,
            faults={k: count for k, count in plan.faults.items() if re.search(arguments.kinds, k)},
            healthy=plan.healthy if re.search(arguments.kinds, "healthy") else (),
        )
        if not (selected.faults or selected.healthy):
            continue
        for record, subject, case in list_runs(selected, split.SEED):
            if (plan.subject, record["case"]) in finished:
                continue
            if arguments.list:
                listed.append(record)
            else:
                record |= diagnose_subject(subject, case, plan.is_expected)
                records.append(record)
                if arguments.out:
                    with arguments.out.open("a") as file:
                        print(json.dumps(record), file=file)
            is_correct = record.get("grade") == "correct"
            hidden_keys = ("kind", "summary") if is_correct else ("kind",)
            print(
                *(value for key, value in record.items() if key not in hidden_keys),
                sep=" | ",
                flush=True,
            )
    if arguments.list:
        print(
            "\nlisted:", dict(Counter(record.get("group", record["subject"]) for record in listed))
        )
    else:
        print_summary(records)


if __name__ == "__main__":
    main()
