"""Watermarks pass through stored results whose jobs run on workers."""

import pytest

from tests.sql.test_pipelines import check


@pytest.mark.parametrize("seed", range(100, 106))
def test_pipeline_on_workers(seed, tmp_path, monkeypatch):
    check(seed, tmp_path / "data", monkeypatch, "SET 'parallelism' = '2'")
