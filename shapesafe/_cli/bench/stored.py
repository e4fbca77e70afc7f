"""Saves and reads a run as JSON. Users keep these, so every released format must stay readable."""

import dataclasses
import datetime
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import machine
from .case import ROLES, Result, Settings, Timing

FORMAT = "shapesafe-bench"
FORMAT_VERSION = 1
_LARGEST_FILE = 64 << 20


@dataclass(frozen=True)
class Run:
    date: str
    quick: bool
    machine: dict[str, str]
    versions: dict[str, str]
    results: list[Result]

    @classmethod
    def now(cls, settings: Settings, results: list[Result]) -> "Run":
        date = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        return cls(
            date, settings.quick, machine.describe(settings.device), machine.versions(), results
        )

    def heading(self) -> str:
        described = f"{self.machine['name']}, {self.machine['threads']} threads"
        return f"{described}, torch {self.versions['torch']}{', quick run' * self.quick}"

    def added_to(self, old: "Run") -> "Run":
        """Return this run's results, and those of `old` that it has not measured."""
        same = (old.quick, old.machine, old.versions) == (self.quick, self.machine, self.versions)
        origin = f"{old.heading()}, shapesafe {old.versions.get('shapesafe')}, {old.date[:10]}"
        merged = {
            result.key: dataclasses.replace(
                result, earlier=result.earlier or (None if same else origin)
            )
            for result in old.results
        }
        merged.update((r.key, r) for r in self.results if r.timings or r.key not in merged)
        return dataclasses.replace(self, results=list(merged.values()))


def save(run: Run, path: Path) -> None:
    document = {"format": FORMAT, "format_version": FORMAT_VERSION, **dataclasses.asdict(run)}
    text = json.dumps(document, indent=1, allow_nan=False) + "\n"
    if path.exists() and not path.is_file():  # Such as /dev/stdout.
        path.write_text(text, encoding="utf-8")
        return
    # An earlier run at this path survives a write that fails.
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load(path: Path) -> Run:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        # Given bytes, json finds UTF-8 or UTF-16 and skips a BOM, as Windows writes them.
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not JSON: {error}.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{path} is not a result of shapesafe bench --json.")
    try:
        version = _field(document, "format_version", int)
        if version == FORMAT_VERSION:
            return _read_run(document)
        if version < 1:
            raise ValueError(f"there is no format {version}")
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}.") from None
    raise ValueError(
        f"{path} has format {version}, and this shapesafe reads up to {FORMAT_VERSION}. Upgrade it."
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("an object has one key twice")
    return record


def _read_run(document: dict[str, Any]) -> Run:
    described, versions = (_field(document, key, dict) for key in ("machine", "versions"))
    for record, required in [(described, ["device", "name", "threads"]), (versions, ["torch"])]:
        for key in [*record, *required]:
            _field(record, key, str)
    results = []
    for number, result in enumerate(_field(document, "results", list), 1):
        try:
            results.append(_read_result(result))
        except ValueError as error:
            raise ValueError(f"in result {number}, {error}") from None
    return Run(
        _field(document, "date", str), _field(document, "quick", bool), described, versions, results
    )


def _read_result(record: Any) -> Result:
    return Result(
        _field(record, "suite", str),
        _field(record, "group", str),
        _field(record, "name", str),
        _field(record, "moved_bytes", int),
        [_read_timing(timing) for timing in _field(record, "timings", list)],
        _field(record, "skipped", str, optional=True),
        _field(record, "earlier", str, optional=True),
    )


def _read_timing(record: Any) -> Timing:
    timing = Timing(
        _field(record, "name", str),
        _field(record, "role", str),
        _field(record, "median", float),
        _field(record, "low", float),
        _field(record, "high", float),
        _field(record, "samples", int),
        _field(record, "host", float, optional=True),
        _field(record, "peak_bytes", int, optional=True),
    )
    if timing.role not in ROLES:
        raise ValueError(f"{timing.role!r} is not a role")
    if not 0 < timing.low <= timing.median <= timing.high:
        raise ValueError(f"the times of {timing.name!r} are not positive and in order")
    return timing


def _field(record: Any, key: str, kind: type, optional: bool = False) -> Any:
    value = record.get(key) if isinstance(record, dict) else None
    if value is None:
        if optional:
            return None
        raise ValueError(f"{key!r} is missing")
    # Tools that rewrite JSON turn 1.0 into 1, and 1 into 1.0.
    if kind in (int, float) and type(value) in (int, float):
        if 0 <= value < 2**63 and math.isfinite(value) and kind(value) == value:
            return kind(value)
    elif type(value) is kind:
        return value
    raise ValueError(f"{key!r} has the value {value!r:.40}")
