"""The input of the folders that a server wrote, and what every sink holds after all of it. See also `story.py`."""

CONFIG = '[functions]\nmodules = ["tests.compatibility.server_functions"]\n'


def _posts(*rows):
    return [dict(zip(("id", "author", "tags"), row, strict=True)) for row in rows]


CHECKPOINTED = _posts((1, "ann", ["x", "y"]), (2, "bob", ["y"]), (3, "cy", ["ann"]))
LOGGED = _posts((4, "ann", ["z"]), (5, "dee", ["x"]))
REST = _posts((6, "bob", ["x", "z"]), (7, "cy", ["w"]), (8, "dee", ["y"]))

# Nobody reads the SELECT's large result, so the server is killed before it gets to the statements after it.
UNFINISHED_SCRIPT = """
    CREATE TABLE steps (n INT);
    INSERT INTO steps VALUES (${first});
    SELECT REPEAT('x', 9000 + n) AS wide FROM padding;
    INSERT INTO steps VALUES (2);
    CREATE TABLE step_count AS SELECT COUNT(*) AS n FROM steps
"""
JAVA_JOB = "SELECT id FROM posts WHERE author = 'bob'"
MQTT_SESSION = {"session_expiry_interval": 0xFFFFFFFF}  # It never expires.

SINKS = {
    "SELECT * FROM shouts": list(enumerate(["ANN!", "BOB!", "CY!", "ANN!", "DEE!", "BOB!", "CY!", "DEE!"], 1)),
    "SELECT * FROM tagged": [(post["id"], tag) for post in CHECKPOINTED + LOGGED + REST for tag in post["tags"]],
    "SELECT * FROM words": [(word,) for word in ("ann", "bob", "cy", "dee", "w", "x", "y", "z")],
    "SELECT * FROM towns": [(1, "Oslo"), (2, "Rome"), (4, "Oslo"), (6, "Rome")],
    "SELECT * FROM latest": [("ann", 4), ("bob", 6), ("cy", 7), ("dee", 8)],
    "SELECT * FROM on_workers": [("ann", 2, 5), ("bob", 2, 8), ("cy", 2, 10), ("dee", 2, 13)],
    "SELECT * FROM bobs_output": [(2,), (6,)],
    "SELECT * FROM steps": [(1,), (2,)],
    "SELECT * FROM step_count": [(2,)],
    "SELECT job FROM sys.rejects": [],
}
