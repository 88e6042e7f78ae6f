"""Tokens, foreign pages, TLS, files, secrets and limits."""

import logging

import msgpack
import pytest
import trustme

import rsqldb
from rsqldb.client.http import wire
from rsqldb.common.config import Config
from rsqldb_server.config import read_settings
from rsqldb_storage.messages import Messages
from tests.server.serving import served

USERS = '[users.ann]\ntoken = "ann-secret"\naccess = "full"\n[users.bob]\ntoken = "bob-secret"\n'


def file_table(path, name="f"):
    return f"CREATE TABLE {name} (v INT) WITH (connector = filesystem, path = '{path}');"


def test_beyond_loopback_it_needs_tokens_or_the_flag(monkeypatch):
    with pytest.raises(rsqldb.Error, match="--no-auth"):
        read_settings(Config(), {"host": "0.0.0.0"})
    assert not read_settings(Config(), {"host": "0.0.0.0", "no_auth": True}).users
    monkeypatch.setenv("RSQLDB_TOKEN", "secret")
    assert [user.access for user in read_settings(Config(), {"host": "0.0.0.0"}).users.values()] == ["full"]


def test_a_wrong_config_is_named_without_its_values():
    with pytest.raises(rsqldb.Error, match="did you mean max_queries"):
        read_settings(Config(server={"max_querys": 1}), {})
    with pytest.raises(rsqldb.Error, match=r"users\.ann\] token") as raised:
        read_settings(Config(users={"ann": {"token": "my secret"}}), {})
    assert "secret" not in str(raised.value)


def test_tokens_are_needed_and_a_reader_changes_nothing(tmp_path):
    with served(tmp_path, USERS) as api:
        for path in ("/api/v1/jobs", "/metrics", "/rsqldb/queryAll", "/%61pi/v1/jobs"):
            assert api.http.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert api.http.get("/health/ready").status_code == 200
        with rsqldb.connect(api.url, token="ann-secret") as ann, rsqldb.connect(api.url, token="bob-secret") as bob:
            ann.execute("CREATE TABLE t (v INT); CREATE TABLE o AS SELECT * FROM t; INSERT INTO t VALUES (1)")
            assert list(bob.query("SELECT * FROM o")) == [(1,)]
            for sql in ("INSERT INTO t VALUES (2)", "SELECT 1; DROP JOB o", "CREATE TOPIC x"):
                with pytest.raises(rsqldb.Error, match="only read"):
                    bob.execute(sql)
            with pytest.raises(rsqldb.Error, match="only read"):
                bob.produce("t", [{"v": 2}])
        api.http.headers["Authorization"] = "Bearer bob-secret"
        for path in ("/topics/t/messages", "/jobs/o/stop", "/scripts", "/query", "/store/write"):
            api.post(path, "SELECT 1; STOP JOB o", 403)
        assert api.http.post("/rsqldb/submit", content="SELECT * FROM t").status_code == 403
        assert api.java("queryAll")["data"][0]["status"] == "RUNNING"


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "http://other.test"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "other.test"}],
)
def test_a_foreign_page_neither_submits_nor_reads(api, headers):
    assert api.http.post("/rsqldb/submit", content="CREATE TOPIC t", headers=headers).status_code == 403
    api.call("GET", "/topics", 403, headers=headers)
    assert api.call("GET", "/topics", headers={"Origin": api.url}) == []


def test_tls(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with served(tmp_path, '[server]\ntls_cert = "server.pem"') as api:
        with pytest.raises(rsqldb.Error, match="CERTIFICATE_VERIFY_FAILED"):
            rsqldb.connect(api.url)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        with rsqldb.connect(api.url) as db:
            assert list(db.query("SELECT 1")) == [(1,)]
    with pytest.raises(rsqldb.Error, match="PEM"), served(tmp_path, tls_cert=tmp_path / "ca.pem"):
        pass


def test_sql_reaches_only_the_files_folder(tmp_path):
    files, outside = tmp_path / "files", tmp_path / "outside.jsonl"
    (files / "linked").mkdir(parents=True)
    (files / "in.jsonl").write_text('{"v": 1}\n')
    outside.write_text('{"v": 2}\n')
    (files / "linked/out.jsonl").symlink_to(outside)
    with rsqldb.connect(tmp_path / "d") as owner:
        owner.execute(file_table(outside, "owners"))
    with served(tmp_path) as api:
        assert "--files" in api.refusal(file_table("in.jsonl"))
    with served(tmp_path, files=files) as api:
        api.submit(f"{file_table('in.jsonl')} {file_table('copy/', 'c')} INSERT INTO c SELECT * FROM f")
        assert (files / "copy/part-0.jsonl").read_text() == '{"v":1}\n'
        paths = (outside, f"file://{outside}", "../outside.jsonl", "*/../../*.jsonl", "linked", "linked/*", "**")
        for sql in (
            *(file_table(path, "g") for path in paths),
            f"SELECT * FROM f /*+ OPTIONS('path' = '{outside}') */",
            f"INSERT INTO c /*+ OPTIONS('path' = '{tmp_path}/new.jsonl') */ VALUES (1)",
            "SELECT * FROM owners",
        ):
            assert "leads out" in api.refusal(sql)
    with pytest.raises(rsqldb.Error, match="must not reach"), served(tmp_path, files=tmp_path):
        pass


@pytest.mark.parametrize(
    "option",
    [
        "'password' = 'hunter22'",
        "secret_key = hunter22",
        "'url' = 'x://me:hunter22@h'",
        "'token' = 'hunter22",
        "a = b 'password' = 'hunter22'",
    ],
)
def test_a_secret_is_in_no_error_or_log(api, caplog, option):
    caplog.set_level(logging.DEBUG, "rsqldb")
    sql = f"CREATE TABLE t (v INT) WITH ({option})"
    replies = api.post("/scripts", sql, 400), api.java("submit", sql)
    assert "hunter22" not in f"{replies} {caplog.text}"


def test_a_secret_is_in_no_listing_and_the_catalog_is_no_topic(api):
    api.java("submit", "CREATE TABLE t (v INT) WITH (tag = 'password=hunter22'); SELECT * FROM t")
    assert "hunter22" not in f"{api.java('queryAll')} {api.query('SHOW CREATE TABLE t')}"
    for path in ("messages", "search"):
        api.get(f"/topics/sys.catalog/{path}", 400)
    api.post("/store/read", msgpack.packb({"topic": "sys.catalog", "shard": 0, "offset": 0}), 400)


def test_limits_on_bodies_and_rows(tmp_path):
    with served(tmp_path, max_body_bytes=1000, max_result_rows=2) as api:
        for body in (b" " * 1001, iter([b" " * 600] * 2)):
            assert "max_body_bytes" in api.refusal(body, 413)
        assert "max_result_rows" in api.refusal("SELECT * FROM (VALUES (1), (2), (3))", 413)
        assert api.service.queries == 0


def test_a_malformed_batch_never_reaches_the_store(api):
    api.produce("t", 1)
    batch = wire.messages_to_plain(Messages.of(["a", "b"]))
    batch[0][0] = b"a\n"
    api.post("/store/write", msgpack.packb({"topic": "t", "messages": batch, "shard": None, "flush": None}), 400)
    assert api.get("/topics/t/messages") == "1\n"
