"""Kept jobs over files."""

import json

import pytest

from rsqldb_engine.connectors.files import FileSource
from rsqldb_engine.core.errors import JobError
from rsqldb_engine.formats.protocols import DecodeOptions, Field
from rsqldb_engine.runtime.log import job_reset
from rsqldb_engine.topology import SourceNode, Topology
from tests.engine.runtime.rig import COLUMNS, at, event_time


def append(path, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)


def windowed_count(rig, folder):
    fields = tuple(Field(name, name, dtype) for name, dtype in COLUMNS.items())
    source = FileSource(DecodeOptions(fields, tuple(COLUMNS), {"format": "json", "path": str(folder)}))
    return Topology((SourceNode("files", source, event_time()), *rig.windowed_count().nodes[1:]))


@pytest.mark.parametrize("max_rows", [1, 100])
def test_files_that_overlap_in_time_make_no_row_late(rig, tmp_path, max_rows):
    append(tmp_path / "in" / "a.jsonl", at(1, 15, 29))
    append(tmp_path / "in" / "b.jsonl", at(2, 3, 16))
    report = rig.run(windowed_count(rig, tmp_path / "in"), max_rows=max_rows)
    assert (rig.windows(), report.rejected, report.left_open) == ([(0, 3), (10, 2), (20, 1)], 0, False)


@pytest.mark.parametrize("crash", [False, True])
def test_a_later_run_reads_new_lines_and_new_files(rig, tmp_path, crash):
    append(tmp_path / "in" / "b.jsonl", at(1, 12))
    rig.run(windowed_count(rig, tmp_path / "in"), crash=crash)
    append(tmp_path / "in" / "b.jsonl", at(13, 21))
    append(tmp_path / "in" / "a.jsonl", at(5, 22))
    rig.run(windowed_count(rig, tmp_path / "in"))
    assert rig.windows() == [(0, 1), (10, 1), (20, 2)]
    assert sorted(rig.read("sys.rejects", "offset", "message")) == [(1, '{"t": 5}'), (3, '{"t": 13}')]


def test_a_job_over_files_can_be_rewound_to_their_beginning_only(rig, tmp_path):
    append(tmp_path / "in" / "a.jsonl", at(1, 2))
    topology = windowed_count(rig, tmp_path / "in")
    rig.run(topology)
    with pytest.raises(JobError, match="only from its beginning"):
        job_reset.plan_rewind("job", topology, rig.storage, offset=1)
    job_reset.rewind("job", rig.storage, job_reset.plan_rewind("job", topology, rig.storage, offset=0))
    rig.run(windowed_count(rig, tmp_path / "in"))
    assert rig.windows() == [(0, 2), (0, 2)]


def test_the_end_of_a_file_ends_a_following_job(rig, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.jsonl").write_text('{"t": 1}')
    assert rig.job(lambda: windowed_count(rig, tmp_path / "in"), mode="follow").run().status == "finished"
    assert rig.windows() == [(0, 1)]
