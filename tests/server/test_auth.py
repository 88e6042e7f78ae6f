"""Rights by topic and group, and namespaces."""

import pytest

import rsqldb
from rsqldb.common.config import Config
from rsqldb_server.auth import Right, Rights, User
from rsqldb_server.config import read_settings
from tests.server.serving import served

USERS = """
[users.admin]
token = "admin"
access = "full"
[users.shop]
token = "shop"
topics = { "orders*" = "read-write", prices = "read", "t*" = "write" }
[users.analyst]
token = "analyst"
access = "read"
topics = { notes = "read-write" }
[users.acme]
token = "acme"
access = "full"
namespace = "acme"
"""


def rights(**fields):
    return Rights("ann", User(token="t", **fields))


def test_the_most_exact_pattern_decides():
    ann = rights(topics={"*": "read", "a*": "write", "a*b*c": "full", "ab": "none"})
    granted = {name: [right.name for right in Right if ann.may(right, name)] for name in ("x", "ax", "abbc", "ab")}
    assert granted == {"x": ["READ"], "ax": ["WRITE"], "abbc": ["READ", "WRITE", "MANAGE"], "ab": []}
    assert not rights(topics={"a": "full"}).sees("b")
    assert not rights(access="full").sees("sys.catalog")


def test_a_name_within_a_topic_has_its_rights_and_a_whole_topic_no_more_than_its_names():
    ann = rights(access="full", topics={"hr": "none", "hr/menu": "read", "home/safe/*": "none"})
    names = ["hr", "hr/pay", "hr/menu", "home", "home/door", "home/safe/code"]
    assert [name for name in names if ann.may(Right.READ, name)] == ["hr/menu", "home/door"]
    assert not ann.reads_all and not ann.is_admin


def test_no_topic_gives_away_a_name_that_is_forbidden():
    assert not rights(access="full", topics={"*secret/*": "none"}).may(Right.READ, "home")  # It has home/secret/a.
    ann = rights(access="full", topics={"a*b/c": "none", "/safe": "none"}, namespace="acme")
    assert [name for name in ("a", "b", "", "/door") if ann.may(Right.READ, f"acme%{name}")] == ["b", "/door"]


def test_a_filter_in_place_of_a_pattern_is_refused():
    with pytest.raises(rsqldb.Error, match=r"\[users.ann\] topics: 'safe/#' is an MQTT filter: write \*"):
        read_settings(Config(users={"ann": {"token": "t", "topics": {"safe/#": "none"}}}), {})


def test_groups_and_namespaces():
    assert rights(access="full").may_use_group("any") and not rights(access="read").may_use_group("any")
    ann = rights(access="full", groups=["bill*"], namespace="acme")
    assert [ann.stored("t"), ann.stored("acme%t"), ann.shown("acme%t"), ann.shown("t")] == [
        "acme%t",
        "acme%t",
        "t",
        None,
    ]
    assert [ann.may_use_group(name) for name in ("acme%billing", "billing", "acme%other")] == [True, False, False]
    assert ann.sees("acme%t") and not ann.sees("other%t")


def test_a_wrong_right_is_named():
    with pytest.raises(rsqldb.Error, match=r"\[users.ann\] topics: .*'read-write'"):
        read_settings(Config(users={"ann": {"token": "t", "topics": {"a": "rw"}}}), {})


def test_http_keeps_to_them(tmp_path):
    with served(tmp_path, USERS) as api:

        def become(user):
            api.http.headers["Authorization"] = f"Bearer {user}"

        become("admin")
        api.submit("CREATE TABLE trap (v INT) WITH ('topic' = 'secret'); INSERT INTO trap VALUES (1)")
        become("shop")
        api.produce("orders", {"v": 1})
        assert api.get("/topics/orders/messages") == '{"v": 1}\n'
        for topic in ("prices", "secret", "trap"):
            api.post(f"/topics/{topic}/messages", "{}", 403)
        for path in ("/topics/secret/messages", "/topics/secret/search", "/topics", "/jobs"):
            api.get(path, 403)
        for path in ("/query", "/scripts", "/store/read"):
            api.post(path, "SELECT * FROM trap", 403)
        become("analyst")
        api.produce("notes", {})
        assert api.query("SELECT * FROM trap") == [(1,)]
        api.post("/scripts", "INSERT INTO trap VALUES (2)", 403)
        become("acme")
        assert api.produce("orders", {"v": 2})["topic"] == "acme%orders"
        assert api.get("/topics/orders/messages") == '{"v": 2}\n'
        api.post("/query", "SELECT * FROM trap", 403)
        assert api.get("/topics/secret/messages", 404)["error"]["message"] == "there is no topic 'acme%secret'"
