"""Random transactions on a source that is restarted, while RSQLDB is killed: the sinks must end up right."""

import os
import random
import threading
import time
from contextlib import closing, suppress

import psycopg
import pymysql

from tests.server.serving import until

SEED = int(os.environ.get("RSQLDB_SEED", "1"))
KILLS = int(os.environ.get("RSQLDB_KILLS", "3"))
ITEMS = 1500
QUERY = """SELECT k.label, COUNT(*) AS items, SUM(i.amount) AS amount, SUM(CHAR_LENGTH(i.note)) AS letters
    FROM items i JOIN kinds k ON k.id = i.kind GROUP BY k.label"""
BALANCE = "SELECT SUM(amount) AS amount FROM (SELECT amount FROM items UNION ALL SELECT reserve FROM kinds) AS every"


def create_source(remote):
    items = ", ".join(f"({n}, {n % 5}, 0, REPEAT('n', {3000 if n % 50 == 0 else 1}))" for n in range(ITEMS))
    remote.execute(
        "CREATE TABLE kinds (id INT PRIMARY KEY, label VARCHAR(20), reserve INT)",
        "CREATE TABLE items (id INT PRIMARY KEY, kind INT, amount INT, note TEXT)",
        *["ALTER TABLE items ALTER note SET STORAGE EXTERNAL"] * remote.is_postgres,
        f"INSERT INTO kinds VALUES {', '.join(f'({n}, {str(n)!r}, 0)' for n in range(5))}",
        f"INSERT INTO items VALUES {items}",
    )
    chunks = {"scan.incremental.snapshot.chunk.size": 10}
    return f"""
        CREATE TABLE kinds (id INT PRIMARY KEY NOT ENFORCED, label STRING, reserve INT) {remote.cdc("kinds")};
        CREATE TABLE items (id INT PRIMARY KEY NOT ENFORCED, kind INT, amount INT, note STRING)
            {remote.cdc("items", **chunks)};
        CREATE TABLE totals (label STRING PRIMARY KEY NOT ENFORCED, items BIGINT, amount BIGINT, letters BIGINT)
            {remote.jdbc("totals")};
        CREATE TABLE balances (amount BIGINT PRIMARY KEY NOT ENFORCED) {remote.jdbc("balances")};
        EXECUTE STATEMENT SET BEGIN INSERT INTO totals {QUERY}; INSERT INTO balances {BALANCE}; END"""


def random_transaction(rng, cursor, new_id):
    """It leaves the sum of all amounts and reserves at 0."""
    cursor.execute("BEGIN")
    for _ in range(rng.randint(1, 4)):
        cursor.execute(f"SELECT id, amount FROM items WHERE id >= {rng.randrange(ITEMS - 200)} ORDER BY id LIMIT 1")
        (item, amount), delta = cursor.fetchone(), rng.randint(1, 99)
        statement, moved = rng.choice(
            [
                (f"UPDATE items SET amount = amount + {delta}, kind = {delta % 5} WHERE id = {item}", delta),
                (f"UPDATE items SET id = {next(new_id) * rng.choice([1, -1])} WHERE id = {item}", 0),
                (f"UPDATE items SET note = REPEAT('m', {delta * 50}) WHERE id = {item}", 0),
                (f"INSERT INTO items VALUES ({next(new_id)}, {delta % 5}, {delta}, 'new')", delta),
                (f"DELETE FROM items WHERE id = {item}", -amount),
                (f"UPDATE kinds SET label = '{delta % 4}' WHERE id = {delta % 5}", 0),
            ]
        )
        cursor.execute(statement)
        cursor.execute(f"UPDATE kinds SET reserve = reserve - ({moved}) WHERE id = {rng.randrange(5)}")
    cursor.execute("ROLLBACK" if rng.random() < 0.1 else "COMMIT")


def change_source(remote, done):
    rng, new_id = random.Random(SEED), iter(range(ITEMS, 10**9))
    while not done.wait(0.05):
        with (
            suppress(psycopg.Error, pymysql.Error),
            closing(remote.server.connect(remote.database)) as source,
        ):
            while not done.wait(0.01):
                random_transaction(rng, source.cursor(), new_id)


def table_or_nothing(remote, name):
    with suppress(psycopg.Error, pymysql.Error):
        return sorted(remote.execute(f"SELECT * FROM {name}"))
    return []


def chunks_copied(folder):
    """The capture saves the last key that it has copied after each chunk."""
    with suppress(FileNotFoundError):
        return sum(path.read_bytes().count(b"copied_until") for path in folder.rglob("*") if path.is_file())
    return 0


def test_the_sink_equals_the_query_on_the_source(remote, spawn, tmp_path):
    script, rng, done = create_source(remote), random.Random(SEED), threading.Event()
    balances = set()

    def totals():
        assert process.poll() is None
        balances.update(table_or_nothing(remote, "balances"))
        return table_or_nothing(remote, "totals")

    def wait_for_output():
        before = totals()
        until(lambda: totals() != before, 120)
        time.sleep(rng.random() / 4)

    def wait_for_chunks():
        before = chunks_copied(tmp_path / "data/store")
        until(lambda: chunks_copied(tmp_path / "data/store") > before + 5 or totals(), 120)

    writer = threading.Thread(target=change_source, args=(remote, done))
    writer.start()
    try:
        for number in range(KILLS):
            process, wait = spawn(script), wait_for_chunks if number == 0 else wait_for_output
            wait()
            if number % 2 == 0:
                remote.server.kill()
                remote.server.start()
                wait()
            process.kill()
            process.wait()
        process = spawn(script)
    finally:
        done.set()
        writer.join()
    until(lambda: totals() == sorted(remote.execute(QUERY)), 120)
    totals()
    assert balances == {(0,)}
