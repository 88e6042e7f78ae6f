"""The topic source and sink."""

from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

from rsqldb_engine.connectors.topic.topics import Metadata, StartupMode
from rsqldb_engine.core.batch import INSTANT
from rsqldb_engine.core.errors import DataLossError
from rsqldb_engine.core.time import END_OF_TIME
from rsqldb_storage.messages import Values
from tests.engine.runtime.rig import COLUMNS, Spy, values

HEADERS = pl.Map(pl.String, pl.String)


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (StartupMode("earliest"), [0, 1, 2, 3]),
        (StartupMode("latest"), [3]),
        (StartupMode("offset", 2), [2, 3]),
        (StartupMode("offset", {0: 1}), [1, 2, 3]),
        (StartupMode("time", 1_000_001), [1, 2, 3]),
    ],
)
@pytest.mark.parametrize("crash", [False, True])
def test_only_the_first_run_looks_at_where_to_start(rig, start, expected, crash):
    rig.produce("in", values(0, 1, 2), times=np.array([1000, 2000, 3000]))
    rig.run(rig.copy(start=start), crash=crash)
    rig.produce("in", values(3))
    rig.run(rig.copy(start=start))
    assert rig.read("out", "v") == expected


def test_a_bounded_topic_ends_even_a_following_job(rig):
    rig.produce("in", values(0, 1, 2))
    with rig.open(rig.chain(rig.source(end=StartupMode("offset", 2)), spy := Spy()), mode="follow") as run:
        rig.settle(run)
        assert run.finished
    assert (rig.read("out", "v"), spy.watermarks[-1]) == ([0, 1], END_OF_TIME)


@pytest.mark.parametrize("max_rows", [1, 100])
def test_a_tag_filter_passes_over_other_messages(rig, max_rows):
    rig.produce("in", values(0, 1, 2, 3, 4), tags=Values.from_list(["c", "a", None, "b", "c"]))
    rig.run(rig.copy(tags="a || b"), max_rows=max_rows, crash=True)
    report = rig.run(rig.copy(tags="a || b"))
    assert (rig.read("out", "v"), report.sources[0].backlog) == ([1, 3], 0)


def test_new_topics_and_shards_are_read_from_their_beginning(rig):
    with rig.open(rig.copy(start=StartupMode("latest")), mode="follow") as run:
        rig.settle(run)
        rig.produce("in", values(1))
        rig.settle(run)
        rig.store.alter_topic("in", shards=2)
        rig.produce("in", values(2), shard=1)
        rig.settle(run)
    assert rig.read("out", "v") == [1, 2]


def test_messages_from_before_shards_were_added_come_first(rig):
    rig.topic("in", shards=2)
    rig.produce("in", values(1, 2), shard=1)
    rig.store.alter_topic("in", shards=3)
    rig.produce("in", values(3), shard=0)
    rig.produce("in", values(3), shard=2)
    rig.run(rig.copy())
    assert rig.read("out", "v") == [1, 2, 3, 3]


def test_expired_input_stops_the_job_until_it_is_told_to_skip(rig):
    rig.produce("in", values(0))
    rig.run(rig.copy())
    rig.produce("in", values(1, 2, 3))
    rig.store.trim("in", 0, 3)
    for _ in range(2):
        with pytest.raises(DataLossError, match="offsets 1 to 2 of topic 'in', shard 0"):
            rig.run(rig.copy())
    (note,) = rig.run(rig.copy(), skip_expired=True, crash=True).notes
    assert "offsets 1 to 2" in note
    rig.run(rig.copy())
    assert rig.read("out", "v") == [0, 3]


def test_a_topic_that_was_made_again_is_not_taken_for_the_old_one(rig):
    rig.produce("in", values(0))
    rig.run(rig.copy())
    rig.store.drop_topic("in")
    rig.produce("in", values(1, 2))
    with pytest.raises(DataLossError, match="dropped and made again"):
        rig.run(rig.copy())
    rig.run(rig.copy(), skip_expired=True)
    assert rig.read("out", "v") == [0, 1, 2]


def test_metadata_is_read_and_written(rig):
    extra = {"keys": [b"a", b"b", b"\xff"], "tags": ["x", "y", None], "headers": ['{"h":"1"}', None, None]}
    columns = {name: Values.from_list(items) for name, items in extra.items()}
    rig.produce("in", [{"v": 0}, "broken", {"v": 2}], times=np.array([1000, 2000, 3000]), **columns)
    written = {"key": pl.Binary(), "tag": pl.String(), "time": INSTANT, "headers": HEADERS}
    dtypes = {**written, "shard": pl.Int32(), "offset": pl.Int64()}
    source = rig.source(metadata={kind: Metadata(kind, dtype) for kind, dtype in dtypes.items()})
    rig.run(rig.chain(source, spy := Spy(), columns=COLUMNS | written, metadata={kind: kind for kind in written}))
    assert spy.batches[0][0].select(*dtypes).rows() == [
        (b"a", "x", datetime.fromtimestamp(1, UTC), {"h": "1"}, 0, 0),
        (b"\xff", None, datetime.fromtimestamp(3, UTC), None, 0, 2),
    ]
    out = rig.store.read("out", 0, 0).messages
    assert (out.keys.to_list(), out.tags.to_list()) == ([b"a", b"\xff"], [b"x", None])
    assert (out.headers.to_list(), out.times.tolist()) == ([b'{"h":"1"}', None], [1000, 3000])
