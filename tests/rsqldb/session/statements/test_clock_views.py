"""Views and subscriptions with a condition on NOW(), by the real clock."""

import time

import pytest

import rsqldb

TABLE = "CREATE TABLE offers (id INT, starts TIMESTAMP_LTZ(3), ends TIMESTAMP_LTZ(3))"
OPEN = "SELECT id FROM offers WHERE NOW() BETWEEN starts AND ends"


def test_a_view_has_moved_on_when_its_database_is_opened_again(tmp_path):
    with rsqldb.connect(tmp_path) as db:
        db.execute(f"{TABLE}; CREATE MATERIALIZED VIEW on_offer AS {OPEN}")
        turn_ms = int(time.time() * 1000) + 1000
        db.produce("offers", [{"id": 1, "starts": 0, "ends": turn_ms}, {"id": 2, "starts": turn_ms, "ends": 2**42}])
        db.query("SELECT * FROM on_offer")
    time.sleep(max(turn_ms / 1000 + 0.01 - time.time(), 0))
    with rsqldb.connect(tmp_path) as db:
        assert list(db.query("SELECT * FROM on_offer")) == [(2,)]


def test_a_sink_that_cannot_take_a_row_back_is_told_of_proctime():
    with rsqldb.connect() as db, pytest.raises(rsqldb.Error, match=r"Temporal filter.*PROCTIME\(\)"):
        db.execute(f"{TABLE}; CREATE TABLE ids (id INT); INSERT INTO ids {OPEN} EMIT CHANGES")


def test_the_diagnosis_tells_of_rows_that_wait_for_the_clock():
    with rsqldb.connect() as db:
        db.execute(f"{TABLE}; CREATE MATERIALIZED VIEW on_offer AS {OPEN}")
        db.produce("offers", [{"id": 1, "starts": 2**41, "ends": 2**42}])
        assert not list(db.query("SELECT * FROM on_offer"))
        assert "1 row that the clock has yet to reach" in str(list(db.query("EXPLAIN JOB 'on_offer'")))
