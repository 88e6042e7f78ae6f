"""Topics, groups and messages over HTTP."""

import json

import polars as pl
import pyarrow as pa
import pytest

MESSAGES = "/topics/t/messages"


def test_topics_and_groups_are_managed(api):
    assert api.call("PUT", "/topics/t", json={"options": {"shards": 2, "compact": True}})["shards"] == 2
    assert api.call("PATCH", "/topics/t", json={"options": {"shards": "3"}})["compact"]
    assert "shards" in api.call("PATCH", "/topics/t", 400, json={"options": {"shard": 1}})["error"]["reason"]
    assert api.produce("t", 1, 2, shard=1, key="k")["offsets"] == [{"shard": 1, "first_offset": 0, "next_offset": 2}]
    assert api.call("PUT", "/topics/t/groups/g", json={"offset": 1, "shard": 1})[0]["lag"] == 1
    api.call("DELETE", "/topics/t/groups/g", 204)
    assert (api.get("/groups"), api.get("/topics")[0]["messages"]) == ([], 2)
    api.call("DELETE", "/topics/t", 204)
    api.get(MESSAGES, 404)


@pytest.mark.parametrize("body", [b'{"a":1}\n{"a":2}', b'\xef\xbb\xbf{"a":1}\r\n{"a":2}\r\n'])
def test_lines_as_they_are_saved(api, body):
    assert api.post(MESSAGES, body)["messages"] == 2
    assert api.get(MESSAGES) == '{"a":1}\n{"a":2}\n'


@pytest.mark.parametrize(
    ("body", "words"),
    [("{}".encode("utf-16"), "UTF-16"), (b'[{"a":1}]', "JSON Lines"), (b"\xff\xff\xff\xff\x08\0\0\0broken", "Arrow")],
)
def test_a_body_that_would_be_misread_is_refused(api, body, words):
    reply = api.call("POST", MESSAGES, 400, content=body, headers={"content-type": "application/json"})
    assert words in reply["error"]["message"]
    assert api.get("/topics") == []


def test_arrow_goes_in_by_the_table_and_comes_out_as_messages(api):
    api.submit("CREATE TABLE prices (k STRING PRIMARY KEY, v INT) WITH (topic = t)")
    api.post(
        "/topics/prices/messages", pl.DataFrame({"k": ["a", "b"], "v": [1, None]}).write_ipc_stream(None).getvalue()
    )
    table = pa.ipc.open_stream(api.http.get(f"/api/v1{MESSAGES}?format=arrow").content).read_all()
    assert table.select(["offset", "key"]).to_pydict() == {"offset": [0, 1], "key": [b"a", b"b"]}
    assert api.query("SELECT * FROM prices") == [("a", 1), ("b", None)]


def test_following_resumes_from_the_last_event_over_all_shards(api):
    api.call("PUT", "/topics/t", json={"options": {"shards": 2}})
    seen, headers = [], {}
    for number in range(0, 9, 3):
        api.produce("t", number, number + 1, shard=0)
        with api.http.stream("GET", f"/api/v1{MESSAGES}?format=sse&follow=1&limit=3", headers=headers) as reply:
            api.produce("t", number + 2, shard=1)
            for field, _, text in (line.partition(": ") for line in reply.iter_lines()):
                if field == "id":
                    headers = {"Last-Event-ID": text}
                elif field == "data":
                    seen.append(int(json.loads(text)["value"]))
    assert sorted(seen) == list(range(9))
    assert json.loads(api.get(MESSAGES, format="jsonl", offset="0:5,1:3"))["value"] == "7"


def test_search_by_key_tag_id_and_time(api):
    api.produce("t", *({"k": n % 2, "n": n} for n in range(500)), key_field="k", tag="old")
    api.post(MESSAGES, b"\xff<b>", tag="new")

    def offsets(**wanted):
        return [message["offset"] for message in api.get("/topics/t/search", **wanted)]

    [last] = api.get("/topics/t/search", tag="new")
    assert (last["value"], last["key"]) == ("?<b>", None)
    assert offsets(id=last["id"]) == [500]
    assert offsets(key="1", limit=2) == [499, 497]
    assert offsets(tag="old", limit=300) == list(range(499, 199, -1))
    assert offsets(since=last["time_ms"] + 1) == offsets(until="2000-01-01") == []
