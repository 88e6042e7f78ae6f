import polars as pl
import pytest

from rsqldb.sql.functions.algorithms import decimals
from tests.sql.sandbox import Sandbox


@pytest.mark.parametrize("step", ["VIEW", "MATERIALIZED VIEW", "TABLE"])
def test_a_timestamp_keeps_its_precision_through_any_step(step, tmp_path):
    with Sandbox(tmp_path) as sandbox:
        frames = sandbox.execute(f"""
            CREATE TABLE t (a TIMESTAMP(0), b TIMESTAMP);
            INSERT INTO t VALUES ('2024-03-10 01:02:03', '2024-03-10 01:02:03.5');
            CREATE {step} v AS SELECT a, MAX(b) AS b FROM t GROUP BY a;
            SELECT CAST(a AS STRING), 'at ' || b FROM v
        """)
        assert pl.concat(frames).rows() == [("2024-03-10 01:02:03", "at 2024-03-10 01:02:03.500000")]


@pytest.mark.parametrize("step", ["MATERIALIZED VIEW", "TABLE"])
def test_a_stored_result_keeps_the_types_of_earlier_rules(step, tmp_path, monkeypatch):
    script = f"""
        CREATE TABLE t (w DECIMAL(38, 18));
        INSERT INTO t VALUES (1.5);
        CREATE {step} v AS SELECT w * w AS p FROM t;
        SELECT CAST(p AS STRING) FROM v
    """
    with Sandbox(tmp_path) as sandbox:
        with monkeypatch.context() as earlier:
            earlier.setattr(decimals, "NARROW_WHOLE_DIGITS", 38)
            sandbox.execute(script)
        assert pl.concat(sandbox.execute(script)).rows() == [("2.250000000000000000",)]
