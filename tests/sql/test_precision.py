import polars as pl
import pytest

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
