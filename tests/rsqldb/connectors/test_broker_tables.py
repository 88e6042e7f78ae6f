"""What is said of a table on a broker before any broker is reached."""

import os
import sys

import pytest

import rsqldb
from rsqldb_storage.errors import Error
from tests.cli.command import Command
from tests.server.serving import served

KAFKA = "'connector' = 'kafka', 'properties.bootstrap.servers' = '127.0.0.1:9'"


@pytest.mark.parametrize(
    ("columns", "options", "reason"),
    [
        ("a INT", "'topic' = 'a:b'", "allows no topic named 'a:b'"),
        ("a INT", "'topic' = 'a;b'", "reads one topic"),
        ("a INT", "'topic-pattern' = 'a.*'", "reads one topic"),
        ("a INT", "'properties.group.id' = 'rsqldb-sys-client'", "belong to the database"),
        ("a INT", "'value.format' = 'avro-confluent', 'value.avro-confluent.url' = 'x'", "the registry's address"),
        ("a INT", "'json.fail-on-missing-field' = 'true'", "must be 'false'"),
        ("a INT, b INT", "'key.fields' = 'a', 'key.fields-prefix' = 'k_'", "key columns that start k_"),
        ("a INT", "'topic' = 'rsqldb-sys-default-jobs'", "belong to the database"),
        ("a INT", "'scan.startup.mode' = 'group-offsets'", "needs 'group'"),
        ("a INT", "'timeout' = 'soon'", "such as '30 s'"),
        ("a INT", "'namespace' = 'a b'", "a namespace is"),
        ("a INT", "'key.fields' = 'b'", "not a physical column"),
        ("a INT", "'key.format' = 'json'", "which columns make up the key"),
        ("a INT, b INT", "'key.format' = 'raw', 'key.fields' = 'a;b'", "key of one column"),
        ("a INT PRIMARY KEY NOT ENFORCED, b INT", "'key.fields' = 'b'", "cannot name other columns"),
        ("a INT", "'format' = 'parquet'", "for files"),
    ],
)
def test_a_table_that_cannot_work_is_refused(columns, options, reason):
    with rsqldb.connect() as db, pytest.raises(Error, match=reason):
        db.execute(f"CREATE TABLE t ({columns}) WITH ({KAFKA}, {options})")


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("'properties.lingr.ms' = '5'", "No such configuration property"),
        ("'properties.stats_cb' = 'x'", "cannot be set here"),
        ("'properties.default.topic.config' = 'x'", "cannot be set here"),
        ("'properties.isolation.level' = 'read_uncommitted'", "always 'read_committed'"),
        ("'properties.ssl.truststore.location' = 'trust.jks'", "must be a PEM file"),
        ("'properties.sasl.username' = 'me'", "needs 'properties.security.protocol'"),
        ("'properties.sasl.password' = '${env:NOT_SET_ANYWHERE}'", "variable NOT_SET_ANYWHERE, which is not set"),
    ],
)
def test_wrong_properties_are_named_before_a_connection_is_made(option, reason):
    with rsqldb.connect() as db, pytest.raises(Error, match=reason):
        db.execute(f"CREATE TABLE t (a INT) WITH ({KAFKA}, {option}); INSERT INTO t VALUES (1)")


def test_secrets_are_not_shown(tmp_path):
    secrets = (
        "'properties.sasl.password' = 'hush-1', 'properties.ssl.key.pem' = 'hush-2', "
        """'properties.sasl.jaas.config' = 'Login required username="me" password="hush-3";'"""
    )
    with served(tmp_path, '[message_storage]\nallowed_brokers = ["kafka://127.0.0.1:9"]') as api:
        api.submit(f"CREATE TABLE t (a INT) WITH ({KAFKA}, {secrets})")
        shown = [api.query(sql) for sql in ("SHOW CREATE TABLE t", "SHOW TABLES", "EXPLAIN SELECT * FROM t")]
        shown.append(api.refusal("CREATE TABLE u (a INT) WITH ('avro-confluent.basic-auth.user-info' = 'me:hush')"))
        shown.append(api.refusal(f"CREATE TABLE u (a INT) WITH ({KAFKA}, {secrets}, 'tpic' = 'x')"))
    assert "127.0.0.1:9" in str(shown)
    assert "hush" not in str(shown)


def test_sql_that_is_sent_to_a_server_reaches_only_what_its_config_allows(tmp_path):
    config = '[message_storage.kafka]\nproperties.bootstrap.servers = "127.0.0.1:9"\nproperties.sasl.password = "x"'
    config += '\nproperties.security.protocol = "SASL_SSL"'
    with served(tmp_path, config) as api:
        api.submit(f"CREATE TABLE t (a INT) WITH ({KAFKA}); CREATE TABLE usual (a INT) WITH ('connector' = 'kafka')")
        api.submit(f"CREATE TABLE same (a INT) WITH ({KAFKA}, 'properties.security.protocol' = 'SASL_SSL')")
        for option, reason in (
            ("'properties.security.protocol' = 'SASL_PLAINTEXT'", "how this server sends its password"),
            ("'properties.bootstrap.servers' = '127.0.0.1:10/://127.0.0.1:9'", "may not reach the broker"),
            ("'properties.bootstrap.servers' = '127.0.0.1:10'", 'allowed_brokers = ["kafka://127.0.0.1:10"]'),
            ("'properties.sasl.password' = '${env:HOME}'", "may not read this server's environment"),
            ("'properties.ssl.ca.location' = 'ca.pem'", "may not set 'properties.ssl.ca.location'"),
            ("'namespace' = 'theirs'", "may not set 'namespace'"),
        ):
            assert reason in api.refusal(f"CREATE TABLE u (a INT) WITH ('connector' = 'kafka', {option})")
            assert reason in api.refusal(f"SELECT * FROM t /*+ OPTIONS({option}) */")


def test_the_configs_options_go_to_its_own_broker_alone(tmp_path):
    (tmp_path / "rsqldb.toml").write_text(
        '[message_storage.kafka]\nproperties.bootstrap.servers = "127.0.0.1:9"\nproperties.no.such.thing = 1'
    )
    with rsqldb.connect(tmp_path) as db:
        db.execute(f"CREATE TABLE t (a INT) WITH ({KAFKA})")
        with pytest.raises(Error, match=r"no\.such\.thing"):
            db.execute("INSERT INTO t VALUES (1)")
        db.execute(f"CREATE TABLE u (a INT) WITH ({KAFKA.replace(':9', ':10')}, 'properties.another' = '1')")
        with pytest.raises(Error, match='"another"'):
            db.execute("INSERT INTO u VALUES (1)")


@pytest.mark.parametrize("before", [None, "kafka://127.0.0.1:9"])
def test_the_flag_for_a_broker_lasts_for_its_command_alone(tmp_path, monkeypatch, before):
    monkeypatch.setenv("RSQLDB_BROKER", before) if before else monkeypatch.delenv("RSQLDB_BROKER", raising=False)
    for arguments in (["--broker", "odd://x", "consume", "t"], ["consume", "t", "--broker", "odd://x"]):
        assert "not as 'odd://x'" in Command(tmp_path)(*arguments).err
        assert os.environ.get("RSQLDB_BROKER") == before


def test_a_missing_client_is_named_with_its_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "rsqldb_storage.brokers.pulsar.adapter", raising=False)
    monkeypatch.delitem(sys.modules, "rsqldb_storage.brokers.pulsar.client", raising=False)
    monkeypatch.setitem(sys.modules, "_pulsar", None)
    table = "CREATE TABLE t (a INT) WITH ('connector' = 'pulsar', 'service-url' = '127.0.0.1:9')"
    with rsqldb.connect() as db, pytest.raises(Error, match=r"needs the package _pulsar: pip install .*\[pulsar\]"):
        db.execute(f"{table}; INSERT INTO t VALUES (1)")
