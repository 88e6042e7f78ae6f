"""`rsqldb test`: runs `.rsqltest` files, and prints their results."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import indent

from rsqldb.testing import files
from rsqldb.testing.cases import Recording, run_case
from rsqldb_cli.output import terminal
from rsqldb_storage.errors import Error


def run_tests(paths: Sequence[Path], record: bool) -> int:
    """Gives the exit status."""
    counts: Counter[str] = Counter()
    for file in dict.fromkeys([file for path in paths for file in files.find_files(path)]):
        for outcome, name, error in _outcomes(file, record):
            counts[outcome] += 1
            _print(f"{outcome:<9}{name}" + (f"\n{indent(str(error), '    ')}" if error else ""))
    _print(", ".join(f"{count} {outcome.lower()}" for outcome, count in counts.items()))
    return 1 if counts["FAILED"] else 0


def _outcomes(file: Path, record: bool) -> Iterator[tuple[str, str, Error | None]]:
    try:
        cases = files.read_cases(file)
    except Error as error:
        yield "FAILED", str(file), error
        return
    recorded: Recording = {}
    for case in cases:
        recording: Recording = {}
        try:
            run_case(case, recording if record else None)
        except Error as error:
            yield "FAILED", f"{file}: {case.name}", error
        else:
            recorded |= recording
            yield "recorded" if recording else "passed", f"{file}: {case.name}", None
    if recorded:
        files.record(file, recorded)


def _print(text: str) -> None:
    terminal.write(terminal.inert(f"{text}\n").encode(errors="backslashreplace"))
