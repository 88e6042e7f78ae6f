"""`s3://` paths, against MinIO."""

import gzip
import io
import secrets
from datetime import datetime

import obstore.store
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rsqldb
from rsqldb_engine.connectors.files import FileSink, rolling
from rsqldb_engine.connectors.protocols import ProducerId
from rsqldb_engine.core.step import Step
from rsqldb_engine.formats.protocols import EncodeOptions
from tests.engine.formats.files import drain, file_source
from tests.server.serving import served
from tests.storage.servers import reserved_port


class Bucket:
    """A fresh folder in the server's bucket."""

    def __init__(self, settings):
        prefix = secrets.token_hex(4)
        self.url, self.endpoint = f"s3://{settings['bucket']}/{prefix}", settings["endpoint"]
        self.client = obstore.store.S3Store(prefix=prefix, client_options={"allow_http": True}, **settings)
        self.options = {
            "s3.endpoint": self.endpoint,
            "s3.access-key": settings["access_key_id"],
            "s3.secret-key": settings["secret_access_key"],
        }

    def text(self, **changed):
        options = self.options | {f"s3.{key.replace('_', '-')}": value for key, value in changed.items()}
        return ", ".join(f"'{key}' = '{value}'" for key, value in options.items() if value)

    def file(self, path, **changed):
        return f"'{self.url}/{path}' /*+ OPTIONS({self.text(**changed)}) */"

    def names(self):
        return [item["path"] for page in self.client.list() for item in page if not item["path"].count("/.")]


@pytest.fixture
def bucket(servers):
    return Bucket(servers("s3").settings)


@pytest.fixture
def db():
    with rsqldb.connect() as db:
        yield db


def test_objects_folders_and_globs(db, bucket, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "not-for-these-keys")
    bucket.client.put("in/k=a%20b/1.csv", b"n\n1\n")
    bucket.client.put("in/k=c/2.csv.gz", gzip.compress(b"n\n2\n"))
    bucket.client.put("in/_SUCCESS", b"done")
    bucket.client.put("inner.json", b'[{"n": 3}]')
    assert list(db.query(f"SELECT * FROM {bucket.file('in')}")) == [(1, "a b"), (2, "c")]
    assert list(db.query(f"SELECT n FROM {bucket.file('**/*.gz')}")) == [(2,)]
    assert list(db.query(f"SELECT n FROM {bucket.file('*.json')}")) == [(3,)]
    assert list(db.query(f"SELECT n FROM {bucket.file('inner.json')}")) == [(3,)]


def test_parquet_is_read_across_row_groups(bucket):
    stored, last = io.BytesIO(), datetime(9999, 12, 31)
    table = pa.table({"n": range(100), "ts": [last] * 100})
    pq.write_table(table, stored, row_group_size=30, use_deprecated_int96_timestamps=True)
    bucket.client.put("a.parquet", stored.getvalue())
    source = file_source(bucket.url, {"n": pl.Int32, "ts": pl.Datetime("us")}, bucket.options)
    assert drain(source, max_rows=45) == ([(n, last) for n in range(100)], [])


@pytest.mark.parametrize("path", ["out.parquet", "out.csv.gz", "out"])
def test_a_stored_job_goes_on_with_new_objects(tmp_path, bucket, path):
    script = (
        f"CREATE TABLE o (n INT, k STRING) PARTITIONED BY (k) "
        f"WITH ('connector' = 'filesystem', 'path' = '{bucket.url}/{path}', {bucket.text()});"
        f"INSERT INTO o SELECT n, k FROM {bucket.file('in')}"
    )
    for number in (1, 2):
        bucket.client.put(f"in/{number}.csv", f"n,k\n{number},é/ +\n".encode())
        with rsqldb.connect(tmp_path) as db:
            db.execute(script)
            assert list(db.query("SELECT * FROM o")) == [(n, "é/ +") for n in range(1, number + 1)]
            assert "test-secret" not in str(list(db.query("SHOW CREATE TABLE o")))
    assert sum(name.startswith(f"{path}/k=%C3%A9%2F%20%2B/part-") for name in bucket.names()) == 2


def test_rows_that_a_checkpoint_staged_outlast_a_crash(bucket, monkeypatch):
    def run(epoch, *sequences):
        monkeypatch.setattr(rolling, "_open", set())
        sink = FileSink(EncodeOptions({"v": pl.Int64()}, {"path": bucket.url, **bucket.options}))
        sink.open(ProducerId("w", epoch))
        for sequence in sequences:
            sink.write(sink.encode(pl.DataFrame({"v": [sequence]}), Step(sequence, 0)), sequence)
        return sink

    run(1, 1, 2).flush()
    run(2, 2, 3).close()
    run(3, 3, 4).close()
    assert drain(file_source(bucket.url, {"v": pl.Int64}, bucket.options))[0] == [(1,), (2,), (3,), (4,)]


def test_a_tables_endpoint_wins_over_the_environments(db, bucket, monkeypatch):
    bucket.client.put("a.csv", b"n\n1\n")
    with reserved_port() as port:
        for variable in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            monkeypatch.setenv(variable, f"http://127.0.0.1:{port}")
        assert list(db.query(f"SELECT * FROM {bucket.file('a.csv')}")) == [(1,)]
        with pytest.raises(rsqldb.Error, match=f"cannot be reached at http://127.0.0.1:{port}"):
            db.query(f"SELECT * FROM {bucket.file('a.csv', endpoint=None)}")


def test_failures_name_their_cause(db, bucket):
    bucket.client.put("a.csv", b"n\n1\n")
    for source, message in [
        (bucket.file("a.csv", secret_key="wrong"), "access was refused"),
        (bucket.file("", secret_key="wrong"), "SignatureDoesNotMatch|access was refused"),
        (bucket.file("b.csv"), "No file matches"),
        (bucket.file("a.csv").replace("messages", "missing"), "NoSuchBucket|bucket does not exist"),
        (bucket.file("../a.csv"), "must be like"),
        (bucket.file("a.csv", secret_key=None), "given together"),
    ]:
        with pytest.raises(rsqldb.Error, match=message):
            db.query(f"SELECT * FROM {source}")


def test_a_server_reaches_only_listed_endpoints_and_lends_no_keys(tmp_path, bucket, monkeypatch):
    bucket.client.put("a.csv", b"n\n1\n")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", bucket.options["s3.access-key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", bucket.options["s3.secret-key"])
    without_keys = f"SELECT * FROM {bucket.file('a.csv', access_key=None, secret_key=None)}"
    declared = f"CREATE TABLE t (n INT) WITH ('connector' = 'filesystem', 'path' = '{bucket.url}', {bucket.text()})"
    with rsqldb.connect() as db:
        assert list(db.query(without_keys)) == [(1,)]
    with served(tmp_path) as api:
        for sql in (f"SELECT * FROM {bucket.file('a.csv')}", declared, declared.replace("(n INT)", "")):
            assert f'allowed_urls = ["{bucket.endpoint}"]' in api.refusal(sql)
    with served(tmp_path, f'[message_storage]\nallowed_urls = ["{bucket.endpoint}/"]') as api:
        assert api.query(f"SELECT * FROM {bucket.file('a.csv')}") == [(1,)]
        assert "may not use the keys in its environment" in api.refusal(without_keys)
