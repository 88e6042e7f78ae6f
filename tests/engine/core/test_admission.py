import threading
from concurrent.futures import ThreadPoolExecutor

from rsqldb_engine.core import admission


def test_blocked_work_gives_up_its_place():
    count = 3 * admission.MAX_ADMITTED
    all_inside = threading.Barrier(count, timeout=60)

    def work(_):
        with admission.admitted():
            return all_inside.wait()

    with ThreadPoolExecutor(count) as pool:
        assert sorted(pool.map(work, range(count))) == list(range(count))
