"""Print the results of the benchmark as Markdown tables."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from benchmarks.diagnosis.cases import is_channel_fault

Record = dict[str, Any]

CHANNELS_WITH_NORM = "channel, with batch normalization"
CHANNELS_WITHOUT_NORM = "channel, without batch normalization"
TRANSFORMER_LAYERS = "layer of a pretrained transformer"
KNOWN_KINDS = "other kinds that development used"
NEW_KINDS = "kinds that development did not use"
SCENARIOS = "scenarios with an expected verdict"
HEALTHY = "healthy"


def print_table(records: list[Record], get_group: Callable[[Record], str]) -> None:
    print("\n| | Faults | Ranked first | Confirmed | Wrongly confirmed |\n|---|---|---|---|---|")
    for group in sorted(set(map(get_group, records))):
        members = [record for record in records if get_group(record) == group]
        grades = Counter(record.get("grade") for record in members)
        first_count = sum(record.get("rank") == 1 for record in members)
        cells = group, len(members), first_count, grades["correct"], grades["wrong"]
        print("|", " | ".join(map(str, cells)), "|")


def print_summary(records: list[Record]) -> None:
    faults = [record for record in records if record["kind"] != "healthy"]
    print_table(faults, lambda record: record["kind"])
    print_table(
        faults, lambda r: f"{r['subject']}, {'channel' if is_channel_fault(r['kind']) else 'other'}"
    )
    print_table(faults, lambda record: record["verdict"])
    print("\nhealthy:", dict(Counter(r["verdict"] for r in records if r["kind"] == "healthy")))
    if any("group" in record for record in records):
        print_table(faults, lambda record: record["group"])
        print_targets(records)


def print_targets(records: list[Record]) -> None:
    """Print each measure beside its target. A run that raised an exception counts as a miss."""

    def print_row(title: str, flags: list[bool], target: str = "") -> None:
        percentage = f" ({sum(flags) / len(flags):.0%})" if flags else ""
        print(f"| {title} | {sum(flags)} of {len(flags)}{percentage} | {target} |")

    def select_records(key: str, value: str) -> list[Record]:
        return [record for record in records if record[key] == value]

    print("\n| Measure | Result | Target |\n|---|---|---|")
    targets = {CHANNELS_WITH_NORM: "90%", CHANNELS_WITHOUT_NORM: "80%", TRANSFORMER_LAYERS: "80%"}
    for group in (*targets, KNOWN_KINDS, NEW_KINDS):
        members = select_records("group", group)
        flags = [record.get("rank") == 1 for record in members]
        print_row(f"Ranked first: {group}", flags, targets.get(group, ""))
        for name in sorted({r["subject"] for r in members if "@" in r["subject"]}):
            print_row(f"- {name}", [r.get("rank") == 1 for r in members if r["subject"] == name])

    grades = [record.get("grade") for record in select_records("verdict", "localized")]
    print_row("`localized` at the right location", [g == "correct" for g in grades], "98%")
    print_row("- at the whole layer of a faulty channel", [g == "none" for g in grades])
    print_row("- elsewhere, or on a healthy subject", [g in ("wrong", None) for g in grades])

    healthy = select_records("kind", "healthy")
    names = {record["subject"] for record in healthy}
    for verdict, target in {"localized": "0", "anomalous": "at most 10%"}.items():
        flagged = {record["subject"] for record in healthy if record["verdict"] == verdict}
        print_row(
            f"Healthy subjects `{verdict}`", [r["verdict"] == verdict for r in healthy], target
        )
        print_row("- distinct models, in any variant", [name in flagged for name in names])

    scenarios = select_records("group", SCENARIOS)
    print_row(f"Passed: {SCENARIOS}", [r.get("passed", False) for r in scenarios], "80%")
    for kind in sorted({record["kind"] for record in scenarios}):
        print_row(f"- {kind}", [r.get("passed", False) for r in scenarios if r["kind"] == kind])
    print_row("Exceptions", [record["verdict"] == "error" for record in records], "0")
