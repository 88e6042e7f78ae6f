"""Jobs in their own threads."""

import threading

import pytest

from rsqldb_engine.core.errors import RejectError
from rsqldb_engine.jobs import runner as job_module
from rsqldb_storage.errors import BrokerDownError, UnavailableError
from tests.engine.runtime.rig import Spy, at, eventually, values


class Flaky(Spy):
    """Raises the next of some faults at each row with the value 2."""

    def __init__(self, errors):
        super().__init__()
        self.errors = errors

    def process_batch(self, batches, step):
        if self.errors and 2 in batches[0]["v"]:
            raise self.errors.pop()
        return batches[0]


def test_a_backlog_goes_through_the_threads_in_order(rig):
    rig.produce("in", at(*range(300)))
    report = rig.job(rig.windowed_count, max_rows=7, checkpoint_interval_s=0, mode="drain").run()
    assert (report.status, report.rows_written) == ("finished", 30)
    assert rig.windows() == [(start, 10) for start in range(0, 300, 10)]


def test_a_following_job_is_woken_by_input_and_stops_cleanly(rig):
    threads = set(threading.enumerate())
    job = rig.job(rig.copy, mode="follow")
    job.start()
    for v in range(3):
        rig.produce("in", values(v))
        eventually(lambda v=v: v in rig.read("out", "v"))
    job.stop()
    assert job.wait(30)
    assert job.report().status == "stopped"
    eventually(lambda: set(threading.enumerate()) <= threads)
    assert rig.run(rig.copy()).sources[0].messages == 0


def test_catching_up_waits_for_the_input_so_far(rig):
    job = rig.job(rig.copy, mode="follow", max_rows=3)
    job.start()
    for turn in range(1, 4):
        rig.produce("in", values(*range(20)))
        assert job.catch_up(30)
        assert len(rig.read()) == 20 * turn
    job.stop()
    job.wait()


def test_a_passing_fault_is_retried_from_the_log(rig, monkeypatch):
    monkeypatch.setattr(job_module, "FIRST_RETRY_S", 0.001)
    errors = [UnavailableError("the disk is full")] * 3
    rig.produce("in", values(0, 1, 2, 3))
    rig.job(lambda: rig.chain(rig.source(), Flaky(errors)), max_rows=1).run()
    assert (rig.read("out", "v"), errors) == ([0, 1, 2, 3], [])


def test_a_job_that_is_not_following_gives_up(rig, monkeypatch):
    monkeypatch.setattr(job_module, "FIRST_RETRY_S", 0.001)
    errors = [UnavailableError("the disk is full")] * 100
    rig.produce("in", values(2))
    with pytest.raises(UnavailableError):
        rig.job(lambda: rig.chain(rig.source(), Flaky(errors))).run()


def test_a_job_waits_only_for_a_broker_that_has_answered(rig, monkeypatch):
    def unreachable():
        raise BrokerDownError("nobody is there")

    monkeypatch.setattr(job_module, "FIRST_RETRY_S", 0.0001)
    with pytest.raises(BrokerDownError):
        rig.job(unreachable).run()
    errors = [BrokerDownError("it is down")] * 8
    rig.produce("in", values(*range(100, 200), 2))
    rig.job(lambda: rig.chain(rig.source(), Flaky(errors)), max_rows=20).run()
    assert (len(rig.read("out", "v")), errors) == (101, [])


def test_a_failing_job_leaves_the_others_running(rig):
    failing = rig.job(lambda: rig.chain(rig.source(), topic="other"), "failing", mode="follow", fail_on_reject=True)
    healthy = rig.job(rig.copy, mode="follow")
    failing.start()
    healthy.start()
    rig.produce("in", ["broken"])
    assert failing.wait(30)
    assert isinstance(failing.report().error, RejectError)
    rig.produce("in", values(1))
    assert healthy.catch_up(30)
    assert (rig.read("out", "v"), healthy.report().status) == ([1], "running")
    healthy.stop()
    healthy.wait()


def test_recovering_finishes_the_log_and_reads_nothing_new(rig):
    rig.produce("in", values(1))
    rig.run(rig.copy(), crash=True)
    rig.store.drop_topic("out")
    rig.produce("in", values(2))
    rig.job(rig.copy).recover()
    assert rig.read("out", "v") == [1]
