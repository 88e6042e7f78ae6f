"""Going on after a crash, and changing where a job stands."""

import shutil

import msgpack
import numpy as np
import pytest

from rsqldb_engine.core.errors import JobError
from rsqldb_engine.runtime.log import job_reset
from rsqldb_engine.runtime.log.step_log import log_topic
from rsqldb_storage.errors import FencedError
from rsqldb_storage.messages import Messages, Values
from tests.engine.runtime.rig import SECOND, Spy, at, values


def test_logged_steps_come_again_as_they_were_and_write_nothing_twice(rig):
    rig.produce("in", [*values(0, 1, 2), "broken"])
    rig.run(rig.copy(), max_rows=2, crash=True)
    rig.produce("in", values(3, 4, 5))
    rig.run(rig.chain(rig.source(), spy := Spy()))
    assert [batch["v"].to_list() for (batch,) in spy.batches] == [[0, 1], [2], [3, 4, 5]]
    assert (rig.read("out", "v"), rig.read("sys.rejects", "offset")) == ([0, 1, 2, 3, 4, 5], [3])


def test_replay_keeps_the_clock(rig):
    rig.produce("in", at(0, 0))
    rig.run(rig.windowed_count(processing_time=True), crash=True)
    rig.now_us += 500 * SECOND
    rig.run(rig.windowed_count(processing_time=True))
    assert rig.windows() == [(1000, 2)]


def test_shards_added_to_the_sink_after_a_crash_get_no_old_output(rig):
    def keyed_copy():
        return rig.chain(rig.source(), key=("k",))

    rig.produce("in", [{"k": str(v), "v": v} for v in range(40)])
    rig.run(keyed_copy(), max_rows=20, crash=True)
    rig.store.alter_topic("out", shards=4)
    rig.run(keyed_copy())
    assert sorted(rig.read("out", "v")) == list(range(40))


def test_a_lost_state_folder_is_rebuilt(rig):
    rig.produce("in", at(1, 2))
    rig.run(rig.windowed_count())
    rig.storage.state_disk.close()
    shutil.rmtree(rig.state_folder)
    rig.store.trim("in", 0, 2)
    rig.produce("in", at(3, 10))
    rig.run(rig.windowed_count())
    assert rig.windows() == [(0, 3)]


def test_checkpoints_come_by_the_clock_and_trim_the_log(rig):
    with rig.open(rig.copy(), mode="follow") as run:
        for v in range(20):
            rig.produce("in", values(v))
            run.step()
            rig.now_us += SECOND // 4
        first, end = rig.store.bounds(log_topic("job"), 0)
    assert end - first <= 5


def test_an_older_run_is_fenced(rig):
    rig.produce("in", values(1))
    with rig.open(rig.copy(), mode="follow") as old:
        rig.settle(old)
        rig.run(rig.copy())
        rig.produce("in", values(2))
        with pytest.raises(FencedError, match="started again elsewhere"):
            old.step()
    assert rig.read("out", "v") == [1]


def test_input_since_the_checkpoint_is_not_compacted(rig):
    rig.topic("in", compact=True)
    rig.produce("in", values(1, 2, 3), keys=Values.from_list("kkk"))
    rig.run(rig.copy(), crash=True)
    rig.store.clean()
    assert rig.read("in", "v") == [1, 2, 3]
    rig.run(rig.copy())
    rig.store.clean()
    assert (rig.read("in", "v"), rig.read("out", "v")) == ([3], [1, 2, 3])


def test_a_job_shows_its_lag_as_a_group(rig):
    rig.produce("in", values(1, 2))
    rig.run(rig.copy())
    assert rig.store.committed_offsets("in", 0) == {"job": 2}


def test_a_job_with_no_home_keeps_nothing(rig):
    rig.produce("in", at(1, 12))
    rig.run(rig.windowed_count(), kept=False)
    assert not any("job" in topic.name for topic in rig.store.topics(internal=True))
    assert not rig.state_folder.exists()


def test_a_log_from_a_newer_release_is_refused(rig):
    rig.run(rig.copy())
    rig.store.write(log_topic("job"), Messages.of([msgpack.packb((99, "anything"))]))
    with pytest.raises(JobError, match="newer release"):
        rig.run(rig.copy())


def test_a_forgotten_job_starts_afresh(rig):
    rig.produce("in", at(1, 12))
    rig.run(rig.windowed_count())
    job_reset.forget("job", rig.windowed_count(), rig.storage)
    assert (rig.store.committed_offsets("in", 0), rig.store.holds("in", 0)) == ({}, {})
    rig.run(rig.windowed_count(), mode="drain")
    assert rig.windows() == [(0, 1), (0, 1), (10, 1)]


@pytest.mark.parametrize("steps_before_crash", range(6))
def test_a_rebuild_writes_only_what_follows(rig, steps_before_crash):
    rig.produce("in", [*at(1, 12), "broken", *at(13)])
    rig.run(rig.copy())
    rig.store.drop_topic("out")
    job_reset.rebuild("job", rig.storage)
    rig.produce("in", at(14, 20))
    with rig.open(rig.windowed_count(), max_rows=1, checkpoint_interval_s=0 if steps_before_crash % 2 else 9) as run:
        for _ in range(steps_before_crash):
            run.step()
    rig.run(rig.windowed_count())
    assert (rig.windows(), len(rig.read("sys.rejects"))) == ([(10, 3)], 1)


def test_a_rebuild_keeps_drained_windows_closed(rig):
    rig.produce("in", at(1))
    rig.run(rig.windowed_count(), mode="drain")
    job_reset.rebuild("job", rig.storage)
    rig.produce("in", at(2, 11))
    rig.run(rig.windowed_count(), mode="drain")
    assert rig.windows() == [(0, 1), (10, 1)]


def test_a_rewind_says_what_it_will_write_again(rig):
    rig.produce("in", values(0, 1, 2), times=np.array([1000, 2000, 3000]))
    rig.run(rig.copy())
    plan = job_reset.plan_rewind("job", rig.copy(), rig.storage, time_us=2 * SECOND)
    assert plan.description == ("in: the output of 2 messages will be written again.",)
    job_reset.rewind("job", rig.storage, plan)
    rig.run(rig.copy())
    assert rig.read("out", "v") == [0, 1, 2, 1, 2]
    with pytest.raises(JobError, match="has run since"):
        job_reset.rewind("job", rig.storage, plan)


def test_a_rewound_job_has_the_state_of_that_point(rig):
    rig.produce("in", at(1, 11, 12, 13, 25))
    rig.run(rig.windowed_count())
    job_reset.rewind("job", rig.storage, job_reset.plan_rewind("job", rig.windowed_count(), rig.storage, offset=3))
    rig.run(rig.windowed_count())
    assert rig.windows() == [(0, 1), (10, 3), (10, 3)]
