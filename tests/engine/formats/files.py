"""Driving a source as a job does."""

import msgpack

from rsqldb_engine.connectors.files import FileSource
from tests.engine.formats.decoding import reading


def file_source(path, columns, options=None, **more):
    return FileSource(reading(columns, {"path": str(path), **(options or {})}, **more))


def drain(source, positions=None, max_rows=1 << 20, max_bytes=1 << 24):
    """The rows and the rejects (line, reason, message) from `positions` on, which it moves to the ends."""
    positions = {} if positions is None else positions
    rows, rejects = [], []
    for shard, until in source.end_offsets().items():
        start = positions.get(shard) or source.earliest_offset(shard)
        while piece := source.read(shard, start, until, max_rows, max_bytes):
            assert piece.count <= max_rows
            assert replayed_count(source, shard, start, piece) == piece.count
            start = positions[shard] = msgpack.unpackb(msgpack.packb(piece.end), use_list=False)
            if piece.count:
                decoded = source.decode([piece])
                rows += decoded.frame.rows() if decoded.frame.width else [()] * decoded.frame.height
                if decoded.errors is not None:
                    places = decoded.describe(decoded.errors["_index"])
                    rejects += zip(places["offset"], decoded.errors["_reason"], places["message"], strict=True)
    return rows, rejects


def replayed_count(source, shard, start, piece):
    count = 0
    while start != piece.end:
        again = source.read(shard, start, piece.end, max(piece.count, 1), 1 << 30)
        start, count = again.end, count + again.count
    return count


def read_file(folder, content, columns, options=None, **more):
    """A file's rows and rejects, which must be the same in batches of any size."""
    path = folder / "data"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    source = file_source(path, columns, options, **more)
    whole = drain(source)
    assert drain(source, max_rows=1) == whole
    assert drain(source, max_bytes=20) == whole
    return whole
