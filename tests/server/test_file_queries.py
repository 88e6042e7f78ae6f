"""A server's files folder holds for files that a query names, and for those whose columns are inferred."""

import pytest

from tests.server.serving import served

INFERRING = [
    "SELECT * FROM '{}'",
    "EXPLAIN SELECT * FROM '{}'",
    "CREATE VIEW v AS SELECT * FROM '{}'",
    "CREATE TABLE t WITH ('connector' = 'filesystem', 'path' = '{}')",
]


@pytest.fixture
def files(tmp_path):
    (folder := tmp_path / "files").mkdir()
    (folder / "inside.csv").write_text("n\n1\n")
    (tmp_path / "outside.csv").write_text("private\n2\n")
    (folder / "link.csv").symlink_to(tmp_path / "outside.csv")
    return folder


def test_only_the_files_folder_is_reached(tmp_path, files):
    with served(tmp_path, files=files) as api:
        assert api.query("SELECT * FROM 'inside.csv'") == [(1,)]
        for path in ("../outside.csv", tmp_path / "outside.csv", f"file://{tmp_path}/outside.csv", "link.csv", "*.csv"):
            for sql in INFERRING:
                assert "leads out of this server's files folder" in api.refusal(sql.format(path))
        assert "twice" in api.refusal("SELECT * FROM 'inside.csv' /*+ OPTIONS('path' = '../outside.csv') */")


def test_with_no_files_folder_nothing_is_reached(tmp_path, files):
    with served(tmp_path) as api:
        for sql in INFERRING:
            assert "no files folder" in api.refusal(sql.format(files / "inside.csv"))


def test_partitions_are_written_only_in_the_files_folder(tmp_path, files):
    (files / "out").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (files / "out" / "k=linked").symlink_to(tmp_path / "elsewhere")
    with served(tmp_path, files=files) as api:
        for name in ("csv", "parquet"):
            options = f"'connector' = 'filesystem', 'path' = 'out', 'format' = '{name}'"
            api.submit(f"CREATE OR REPLACE TABLE o (n INT, k STRING) PARTITIONED BY (k) WITH ({options})")
            api.submit("INSERT INTO o VALUES (1, '../../elsewhere')")
            assert (
                "leads out"
                in api.http.post("/api/v1/scripts?wait=true", content="INSERT INTO o VALUES (2, 'linked')").text
            )
    assert not list((tmp_path / "elsewhere").iterdir())
