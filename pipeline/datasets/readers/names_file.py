"""CASIA-WebFace's names.txt, which names and orders the numbered class directories."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from pipeline.datasets.readers.csv_parser import read_text
from pipeline.datasets.samples import Sample, normalize_label
from serving.errors import UserError

NAMES_FILE = "names.txt"

_LINE = re.compile(r'"?(\d+)"?[\s,;]+"?(.+?)"?')


def apply_names_file(samples: list[Sample], path: Path) -> list[Sample]:
    """Relabel and reorder `samples`. Unlisted directories keep their number and sort last."""
    if not all(sample.label.isdigit() for sample in samples if sample.label):
        return samples
    # Spreadsheets drop leading zeros.
    labels_in_use = {sample.label for sample in samples if sample.label}
    padded = {label.lstrip("0") or "0": label for label in sorted(labels_in_use)}
    names: dict[str, str] = {}
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if match := _LINE.fullmatch(line.strip()):
            number = match[1] if match[1] in labels_in_use else padded.get(match[1], match[1])
            name = normalize_label(match[2])
            if names.setdefault(number, name) != name:
                raise UserError(
                    f"{path}, line {line_number}: directory {number} is named both "
                    f"{names[number]!r} and {name!r}"
                )
        elif line.strip():
            raise UserError(
                f"{path}, line {line_number}: expected a directory number and a name, "
                f"not {line[:40]!r}"
            )
    name_counts = Counter(names.values())
    labels: dict[str | None, str] = {
        number: name if name_counts[name] == 1 else f"{name} ({number})"
        for number, name in names.items()
    }
    ranks = {number: rank for rank, number in enumerate(labels)}
    ordered = sorted(samples, key=lambda sample: ranks.get(sample.label, len(ranks)))
    return [replace(sample, label=labels.get(sample.label, sample.label)) for sample in ordered]
