import rsqldb


def test_a_glob_in_a_hint_does_not_end_it(tmp_path):
    (tmp_path / "day").mkdir()
    (tmp_path / "day" / "a.jsonl").write_text('{"n": 1}\n')
    with rsqldb.connect() as db:
        db.execute("CREATE TABLE f (n INT) WITH ('connector' = 'filesystem', 'path' = 'none')")
        sql = f"SELECT n, '*/' /* it's */ FROM f /*+ OPTIONS('path' = '{tmp_path}/*/*.jsonl') */ WHERE n > 0"
        assert list(db.query(sql)) == [(1, "*/")]
