import rsqldb


def test_a_backup_through_either_server_opens_as_a_database_of_its_own(pair, command, tmp_path):
    leader, follower = pair
    with rsqldb.connect(leader.url) as db:
        db.execute("CREATE TABLE t (n INT); CREATE MATERIALIZED VIEW m AS SELECT SUM(n) AS s FROM t")
        for n, server in ((1, leader), (2, follower)):
            db.produce("t", [{"n": n}])
            outcome = command("backup", "copy", "--url", server.url)
            assert outcome.status == 0, outcome.err
    assert command("verify", "--data", "copy").status == 0
    with rsqldb.connect(tmp_path / "copy") as copy:
        copy.produce("t", [{"n": 4}])
        assert list(copy.query("SELECT s FROM m")) == [(7,)]
