from tests.server.serving import served, until


def test_a_link_that_appears_later_is_not_followed_out_of_the_files_folder(tmp_path):
    inbox = tmp_path / "files" / "inbox"
    inbox.mkdir(parents=True)
    (inbox / "a.jsonl").write_text('{"a": "inside"}\n')
    (tmp_path / "private.jsonl").write_text('{"a": "outside"}\n')
    with served(tmp_path, files=inbox.parent) as api:
        api.submit(
            "CREATE TABLE f (a STRING) WITH ('connector'='filesystem', 'path'='inbox',"
            " 'source.monitor-interval'='20 ms');"
            "CREATE TABLE o AS SELECT * FROM f"
        )
        (inbox / "b.jsonl").symlink_to(tmp_path / "private.jsonl")
        assert "b.jsonl leads out" in until(lambda: api.get("/jobs/o")["error"])
        assert api.query("SELECT * FROM o") == [("inside",)]
        api.submit("DROP JOB o")
        assert api.get("/jobs") == []
