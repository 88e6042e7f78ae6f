"""Parses test files, and writes recorded rows back to them. Imports no Polars."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rsqldb.common.errors import near_miss
from rsqldb_storage.errors import Error

SUFFIX = ".rsqltest"

_FORMS = {
    "script": (r"(.+)", "script FILE"),
    "var": (r"([^=\s]+)\s*=\s*(.*)", "var NAME = VALUE"),
    "set": (r"([^=\s]+)\s*=\s*(.*)", "set KEY = VALUE"),
    "start": (r"(.+)", "start TIME"),
    "case": (r"(.+)", "case NAME"),
    "feed": (r"(\S+)(?:\s+from\s+(.+))?", "feed TABLE, or feed TABLE from FILE"),
    "delete": (r"(\S+)", "delete TABLE"),
    "clock": (r"(to|by)\s+(.+)", "clock to TIME, or clock by LENGTH"),
    "watermark": (r"(?:(\S+)\s+)?to\s+(.+)", "watermark to TIME, or watermark TABLE to TIME"),
    "drain": (r"", "drain, with nothing after it"),
    "expect": (r"(.+)", "expect TABLE, or expect SELECT ..."),
    "rejects": (r"", "rejects, with each on an indented line below"),
}
SET_UP = ("script", "var", "set", "start")
CHECKS = ("expect", "rejects")
_LINE_END = re.compile(r"\r\n|\r|\n")


@dataclass(eq=False)
class CaseStep:
    line: int
    word: str
    arguments: tuple[str, ...]
    """Empty where an optional one is left out."""
    rows: dict[int, str] = field(default_factory=dict)
    """By their lines."""

    @property
    def takes_rows(self) -> bool:
        return self.word in ("delete", *CHECKS) or (self.word == "feed" and not self.arguments[1])


@dataclass(frozen=True)
class Case:
    file: Path
    name: str
    line: int
    steps: list[CaseStep]
    """First those that stand before the file's first case."""


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8; save it in that encoding") from None


def find_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = (file for file in path.rglob(f"*{SUFFIX}") if file.is_file())
    files = sorted(file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts))
    if not files:
        raise Error(f"{path} holds no test file; their names end in {SUFFIX}")
    return files


def read_cases(file: Path) -> list[Case]:
    shared: list[CaseStep] = []
    cases: list[Case] = []
    for step in _steps(file):
        steps = cases[-1].steps if cases else shared
        if step.word == "case":
            if any(case.name == step.arguments[0] for case in cases):
                raise Error(f"{file}:{step.line}: an earlier case has this name")
            cases.append(Case(file, step.arguments[0], step.line, list(shared)))
        elif step.word in SET_UP and any(each.word not in SET_UP for each in steps[len(shared) if cases else 0 :]):
            raise Error(f"{file}:{step.line}: {step.word} must stand before the steps of its case")
        else:
            steps.append(step)
    cases = cases or [Case(file, file.stem, 1, shared)]
    for case in cases:
        words = {step.word for step in case.steps}
        if "script" not in words:
            raise Error(f"{file}:{case.line}: a test needs a line such as: script job.sql")
        if words.isdisjoint(CHECKS):
            raise Error(f"{file}:{case.line}: this test checks nothing; it needs expect or rejects")
    return cases


def _steps(file: Path) -> list[CaseStep]:
    steps: list[CaseStep] = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if not (text := line.strip()) or line.startswith("#"):
            continue
        if line[0].isspace() or line[0] == "{":
            if not (steps and steps[-1].takes_rows):
                raise Error(f"{file}:{number}: only rows are indented, under feed, delete, expect or rejects")
            steps[-1].rows[number] = text
            continue
        first, *rest = text.split(maxsplit=1)
        if (word := first.lower()) not in _FORMS:
            advice = near_miss(word, _FORMS) or f"; rows are indented, and other lines begin with {', '.join(_FORMS)}"
            raise Error(f"{file}:{number}: unexpected {first:.40}{advice}")
        if not (parts := re.fullmatch(_FORMS[word][0], "".join(rest), re.IGNORECASE)):
            raise Error(f"{file}:{number}: write it as: {_FORMS[word][1]}")
        steps.append(CaseStep(number, word, parts.groups("")))
    return steps


def record(file: Path, found: Mapping[CaseStep, Sequence[str]]) -> None:
    """Put new rows under some steps, and leave every other line as it is."""
    text = file.read_bytes().decode()
    lines, new = _LINE_END.split(text), {step.line: rows for step, rows in found.items()}
    old = {number for step in found for number in step.rows}
    written = []
    for number, line in enumerate(lines, 1):
        if number not in old:
            written += [line, *(f"  {row}" for row in new.get(number, ()))]
    file.write_bytes(("\r\n" if "\r\n" in text else "\n").join(written).encode())
