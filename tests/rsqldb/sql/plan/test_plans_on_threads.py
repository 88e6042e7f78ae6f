"""Jobs, sessions and workers lay out their plans at the same time."""

import threading
from concurrent.futures import ThreadPoolExecutor

from rsqldb.sql.plan.nodes import Node


def test_one_plans_columns_do_not_wait_for_anothers():
    both_inside = threading.Barrier(2, timeout=30)

    class Meeting(Node):
        @property
        def inputs(self):
            both_inside.wait()
            return ()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: Meeting().columns, range(2))) == [(), ()]
