"""Running the cases of test files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from rsqldb.common import option_types as q
from rsqldb.testing.comparing import MismatchError
from rsqldb.testing.files import SET_UP, Case, CaseStep, read_text
from rsqldb.testing.job import JobTest
from rsqldb_storage.errors import Error

Recording = dict[CaseStep, Sequence[str]]


class CaseError(Error):
    """A case has failed."""


def run_case(case: Case, recording: Recording | None = None) -> None:
    """With a `recording`, rows that differ are put there and fail nothing."""
    with _at(case, case.line), _set_up(case) as job:
        for step in case.steps:
            with _at(case, step.line):
                try:
                    _take(job, step, case.file.parent)
                except MismatchError as mismatch:
                    if recording is None:
                        raise
                    recording[step] = mismatch.found
                    if step.word == "rejects":
                        job.expect_rejects(*mismatch.found)


@contextmanager
def _at(case: Case, line: int) -> Iterator[None]:
    try:
        yield
    except CaseError:
        raise
    except (Error, MismatchError) as error:
        raise CaseError(f"{case.file}:{line}: {error}") from None


def _set_up(case: Case) -> JobTest:
    given = {word: [step.arguments for step in case.steps if step.word == word] for word in SET_UP}
    start: dict[str, Any] = {"start": given["start"][-1][0]} if given["start"] else {}
    variables, settings = ({pair[0]: pair[1] for pair in given[word]} for word in ("var", "set"))
    return JobTest(case.file.parent / given["script"][-1][0], variables=variables, settings=settings, **start)


def _take(job: JobTest, step: CaseStep, folder: Path) -> None:
    rows = list(step.rows.values())
    match step.word, *step.arguments:
        case "feed", table, "":
            job.feed(table, rows)
        case "feed", table, file:
            job.feed(table, [line for line in read_text(folder / file).split("\n") if line.strip()])
        case "delete", table:
            job.delete(table, rows)
        case "clock", how, time:
            job.move_clock(_length(time) if how.lower() == "by" else time)
        case "watermark", table, time:
            job.move_watermark(time, table or None)
        case ("drain",):
            job.drain()
        case "expect", what:
            job.expect(what, rows)
        case ("rejects",):
            job.expect_rejects(*rows)


def _length(text: str) -> timedelta:
    return timedelta(microseconds=q.read("the length", text, q.duration_us))
