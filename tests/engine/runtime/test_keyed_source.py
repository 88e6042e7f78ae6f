import polars as pl

from rsqldb_engine.connectors.topic.keyed import KeyedTopicSource
from rsqldb_engine.formats.protocols import DecodeOptions, Field
from rsqldb_engine.formats.registry import decoder
from rsqldb_storage.messages import Values
from tests.engine.runtime.rig import values


def test_a_key_that_is_written_after_the_end_was_seen_gives_its_earlier_message(rig):
    source = KeyedTopicSource(rig.store, "in", decoder(DecodeOptions((Field("v", "v", pl.Int64()),))), [b"a", b"c"])
    rig.produce("in", values(1, 2, 3), keys=Values.from_list(["a", "a", "b"]))
    end = source.end_offsets()[0]
    rig.produce("in", values(*range(4, 11)), keys=Values.from_list(["a"] * 6 + ["c"]))
    piece = source.read(0, source.start_offsets()[0], end, 100, 1 << 20)
    assert (source.decode([piece]).frame["v"].to_list(), piece.end) == ([2], end)
