"""Logins, rights, TLS and bad input."""

import random
import socket
import struct
import subprocess
from contextlib import suppress

import psycopg
import pytest

from tests.server.protocols.serving import wired

USERS = """
[users.admin]
token = "secret"
access = "full"
[users.reader]
token = "other"
[users.device]
token = "third"
topics = { "sensors" = "write" }
"""


def test_users_log_in_by_scram_over_tls_and_keep_their_rights(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -keyout {key}"
    subprocess.run([*make.split(), "-out", certificate], check=True, capture_output=True)
    with wired(tmp_path, "postgres", config=USERS, tls_cert=certificate, tls_key=key) as api:

        def connect(user, password, sslmode="require"):
            address = {"host": "127.0.0.1", "port": api.ports["postgres"]}
            return psycopg.connect(**address, user=user, password=password, sslmode=sslmode, autocommit=True)

        refused = {("admin", "wrong"): "authentication failed", ("nobody", "secret"): "authentication failed"}
        refused |= {("device", "third"): "limited to some topics", ("admin", "secret", "disable"): "TLS"}
        for login, reason in refused.items():
            with pytest.raises(psycopg.OperationalError, match=reason):
                connect(*login)
        with connect("admin", "secret") as admin, connect("reader", "other") as reader:
            admin.execute("CREATE TABLE t (n int); INSERT INTO t VALUES (1)")
            for sql in ("INSERT INTO t VALUES (2)", "DROP TABLE t", "COPY t FROM STDIN"):
                with pytest.raises(psycopg.errors.InsufficientPrivilege):
                    reader.execute(sql)
            assert reader.execute("SELECT n, current_user FROM t").fetchall() == [(1, "reader")]
            with pytest.raises(psycopg.Error, match="file"):
                admin.execute(f"SELECT * FROM '{tmp_path}/server.toml'")


def message(kind, body):
    return kind + struct.pack(">i", len(body) + 4) + body


START = message(b"", struct.pack(">i", 3 << 16) + b"user\0u\0\0")
SESSION = [
    message(b"P", b"s\0SELECT $1::numeric, $2::int8[], E'\\x41'::text ~ 'A', (SELECT 1)\0\0\0"),
    message(b"D", b"Ss\0"),
    message(b"B", b"\0s\0\0\2\0\1\0\0\0\2" + struct.pack(">i5hi", 10, 1, 0, 0, 0, 7, 5) + b"{1,2}\0\1\0\1"),
    message(b"E", b"\0\0\0\0\1"),
    message(b"C", b"P\0"),
    message(b"S", b""),
    message(b"Q", b"BEGIN; DECLARE c CURSOR FOR SELECT CAST(oid AS text) FROM pg_am a; FETCH 1 c; ROLLBACK\0"),
]


def exchange(port, data):
    """All that the server answers, until it hangs up."""
    with socket.create_connection(("127.0.0.1", port), timeout=60) as client, suppress(ConnectionError):
        client.sendall(data)
        return b"".join(iter(lambda: client.recv(1 << 16), b""))
    return b""


@pytest.mark.parametrize(
    "frame", [b"Q\0\0\0\3", b"Q\x7f\0\0\0", b"?\0\0\0\4", message(b"Q", b"no end"), message(b"B", b"\0\0\0")]
)
def test_a_malformed_frame_closes_its_own_connection(db, port, frame):
    assert b"SFATAL\0VFATAL\0C08P01\0" in exchange(port, START + frame)
    assert db.execute("SELECT 1").fetchone() == (1,)


def test_damaged_sessions_meet_no_bug(db, port):
    assert b"SERROR" not in exchange(port, START + b"".join(SESSION) + message(b"X", b""))
    chance = random.Random(7)
    for _ in range(150):
        frames = [bytearray(frame) for frame in SESSION]
        for frame in chance.sample([frame for frame in frames if len(frame) > 5], 3):
            frame[chance.randrange(5, len(frame))] = chance.choice([*b"\0\1\xff ()[]',;:$\"", chance.randrange(256)])
        assert b"CXX000" not in exchange(port, START + b"".join(frames) + message(b"X", b"")), frames
    assert db.execute("SELECT 1").fetchone() == (1,)
