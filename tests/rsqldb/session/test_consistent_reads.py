import threading
from concurrent.futures import ThreadPoolExecutor

import rsqldb
from tests.server.serving import until

VIEWS = """
    CREATE TOPIC t WITH ('shards' = '2');
    CREATE TABLE t (k INT, n INT);
    CREATE MATERIALIZED VIEW total AS SELECT SUM(n) AS n FROM t;
    CREATE MATERIALIZED VIEW by_key AS SELECT k, SUM(n) AS n FROM t GROUP BY k;
    CREATE MATERIALIZED VIEW stacked AS SELECT SUM(n) AS n FROM by_key
"""


def test_a_query_sees_views_and_their_table_as_of_the_same_input():
    with rsqldb.connect() as db, ThreadPoolExecutor() as pool:
        db.execute(VIEWS)
        done, written = threading.Event(), [0]

        def write():
            while not done.wait(0.001):
                db.produce("t", [{"k": written[0] % 7, "n": 1}])
                written[0] += 1

        def read(sql):
            for _ in range(8):
                before = written[0]
                result = db.query(sql)
                (sums,) = result.to_polars().rows()
                assert sums[0] >= before
                assert len(set(sums)) == 1 or result.warnings, sums

        writer = pool.submit(write)
        try:
            until(lambda: written[0])
            queries = [
                "SELECT total.n AS a, stacked.n AS b FROM total, stacked",
                "SELECT (SELECT SUM(n) FROM t) AS a, (SELECT SUM(n) FROM by_key) AS b, n FROM total",
                "SELECT n FROM stacked",
            ]
            list(pool.map(read, queries))
        finally:
            done.set()
        writer.result()
