"""What SQL that is sent to a server may reach through the database and webhook connectors, and what it shows."""

import re
import subprocess
import sys

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.rsqldb.connectors.test_webhook import receiver  # noqa: F401
from tests.server.serving import served, until
from tests.test_docs import ROOT


def allowing(*urls, **secrets):
    pairs = "".join(f'{name} = "{url}"\n' for name, url in secrets.items())
    return f"[message_storage]\nallowed_urls = {list(urls)!r}\n[secrets]\n{pairs}"


def test_only_the_allowed_hosts_are_reached(pg, receiver, tmp_path):  # noqa: F811
    pg.execute("CREATE TABLE t (id int PRIMARY KEY)")
    with served(tmp_path) as api:
        for sql in (f"CREATE TABLE t {pg.cdc('t')}", f"CREATE TABLE t (id INT) {pg.jdbc('t')}"):
            assert f'allowed_urls = ["{pg.origin}"]' in api.refusal(sql)
        refusal = api.refusal(receiver.script())
        assert f'allowed_urls = ["http://127.0.0.1:{receiver.server_port}"]' in refusal


def test_a_hostname_cannot_add_a_host_to_an_allowed_one(pg, tmp_path):
    pg.execute("CREATE TABLE t (id int PRIMARY KEY)")
    other, real = "127.0.0.9", pg.server.host
    with served(tmp_path, allowing(f"postgresql://{other}:{pg.server.port}", f"postgresql://{other}")) as api:
        for host in (f"{real},@{other}", f"{other}/,{real}", f"{other}#,{real}", f"{other}?,{real}", f"@{other}"):
            assert "must be one name or IP address" in api.refusal(f"CREATE TABLE t {pg.cdc('t', hostname=host)}")


def test_the_secrets_in_a_url_are_not_shown(receiver, tmp_path):  # noqa: F811
    url = "jdbc:postgresql://127.0.0.1:1/shop?user=me&password=a;path-secret&ssl=true"
    with served(tmp_path, allowing(receiver.url, "postgresql://127.0.0.1:1")) as api:
        api.submit(receiver.script())
        api.submit(f"CREATE TABLE t (n INT) WITH ('connector' = 'jdbc', 'url' = '{url}', 'table-name' = 't')")
        shown = str([api.query("SHOW CREATE TABLE hook"), api.query("SHOW CREATE TABLE t")])
        assert f"{receiver.server_port}/******" in shown
        assert "user=me&password=******" in shown
        assert "path-secret" not in shown + api.refusal(receiver.script(", 'method' = 'get'"))


def test_the_server_s_own_logins_and_files_stay_its_own(pg, receiver, tmp_path, monkeypatch):  # noqa: F811
    pg.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    monkeypatch.setenv("SHOP", pg.server.password)
    monkeypatch.setenv("OTHER", "not for SQL")
    with served(tmp_path, allowing(pg.origin, receiver.url, SHOP=pg.origin)) as api:

        def refusal(**options):
            return api.refusal(f"CREATE TABLE t (id INT) {pg.jdbc('t', **options)}")

        assert "may not read OTHER" in refusal(password="${env:OTHER}")
        assert "'username' of t may not read" in refusal(username="${env:SHOP}")
        assert "needs 'username' and 'password'" in refusal(password="")
        assert "may not set 'sslrootcert'" in refusal(sslrootcert=tmp_path / "ca.pem")
        assert f"sends SHOP only to {pg.origin}" in api.refusal(receiver.script(", 'header.x' = '${env:SHOP}'"))
        api.submit(f"CREATE TABLE t (id INT) {pg.jdbc('t', password='${env:SHOP}')}")
        assert api.query("SELECT * FROM t") == [(1,)]


def test_a_table_cannot_borrow_the_login_of_its_slot(pg, tmp_path):
    pg.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    with served(tmp_path, allowing(pg.origin)) as api:
        api.submit(f"CREATE TABLE t {pg.cdc('t')}; CREATE TABLE u (id INT) {pg.cdc('t', password='a guess')}")
        assert api.query("SELECT * FROM t") == [(1,)]
        assert "refused the login" in api.http.post("/api/v1/query", content="SELECT * FROM u").text
        assert pg.server.password not in str(api.query("SHOW CREATE TABLE t"))


def test_a_server_keeps_its_slots_moving_and_reports_their_lag(pg, tmp_path):
    pg.execute("CREATE TABLE t (id int PRIMARY KEY)")
    with served(tmp_path, allowing(pg.origin)) as api:
        api.submit(f"CREATE TABLE t {pg.cdc('t')}")
        assert api.query("SELECT * FROM t") == []
    pg.execute("INSERT INTO t VALUES (1)")
    with served(tmp_path, allowing(pg.origin)) as api:

        def gauges():
            families = text_string_to_metric_families(api.http.get("/metrics").text)
            return {s.name: s.value for f in families for s in f.samples if s.labels.get("slot") == pg.database}

        until(lambda: gauges().get("rsqldb_cdc_connected") and gauges()["rsqldb_cdc_lag_bytes"])
        groups = yaml.safe_load((ROOT / "server/alerts.yml").read_text())["groups"]
        rules = next(group["rules"] for group in groups if group["name"] == "rsqldb-cdc")
        assert {name for rule in rules for name in re.findall(r"rsqldb_\w+", rule["expr"])} == set(gauges())


def test_the_sample_runs_with_one_command(postgres):
    done = subprocess.run([sys.executable, ROOT / "samples/postgres_shop/run.py", "3"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *_, unpaid, paid, kept, computed = done.stdout.splitlines()
    assert (unpaid, paid) == ("webhook: order 3 is unpaid", "webhook: order 3 has been paid")
    assert kept.partition(": ")[2] == computed.partition(": ")[2] != ""
