"""The pytest plug-in: the fixture `rsqldb_job`, and test files as tests. It imports Polars only once one runs."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from rsqldb.testing.files import SUFFIX, Case, read_cases
from rsqldb_storage.errors import Error

if TYPE_CHECKING:
    from rsqldb.testing.job import JobTest


@pytest.fixture
def rsqldb_job(request: pytest.FixtureRequest) -> Iterator[Callable[..., "JobTest"]]:
    """Gives a function that starts a `rsqldb.testing.JobTest` of a script, named from the test's own folder."""
    from rsqldb.testing.job import JobTest

    def start(script: str | os.PathLike[str], **options: Any) -> JobTest:
        return started.enter_context(JobTest(request.path.parent / script, **options))

    with ExitStack() as started:
        yield start


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return _File.from_parent(parent, path=file_path) if file_path.suffix == SUFFIX else None


class _File(pytest.File):
    def collect(self) -> list[pytest.Item]:
        try:
            return [_Item.from_parent(self, name=case.name, case=case) for case in read_cases(self.path)]
        except Error as error:
            raise self.CollectError(str(error)) from None


class _Item(pytest.Item):
    def __init__(self, *, case: Case, **node: Any) -> None:
        super().__init__(**node)
        self._case = case

    def runtest(self) -> None:
        from rsqldb.testing.cases import run_case

        run_case(self._case)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return str(excinfo.value) if isinstance(excinfo.value, Error) else super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self._case.line - 1, self.name
