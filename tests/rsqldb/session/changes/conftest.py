import pytest

import rsqldb


class Pipeline:
    """A kept database, with the questions that these tests ask of it."""

    def __init__(self, db):
        self.db, self.execute, self.produce = db, db.execute, db.produce
        self.store = db._line.store

    def rows(self, sql):
        return sorted(map(tuple, self.db.query(sql if " " in sql else f"SELECT * FROM {sql}")), key=repr)

    def change(self, choice, sql):
        self.execute(f"SET 'pipeline.on-change' = '{choice}'; {sql}; RESET")

    def refuses(self, sql, reason):
        with pytest.raises(rsqldb.Error, match=reason):
            self.execute(sql)

    def messages(self, topic):
        return sum(end for _, end in self.store.shard_bounds(topic))

    def expire(self, topic):
        """All that the topic holds, once its readers have caught up."""
        self.rows("SELECT * FROM sys.rejects")
        self.store.trim(topic, 0, self.store.bounds(topic, 0).next_offset)

    def internal_topics(self, prefix):
        return [topic.name for topic in self.store.topics(internal=True) if topic.name.startswith(prefix)]


@pytest.fixture
def db(tmp_path):
    with rsqldb.connect(tmp_path / "d") as connection:
        connection.execute("CREATE TABLE t (k STRING, v INT)")
        connection.produce("t", [{"k": "a", "v": 1}, {"k": "b", "v": 5}, {"k": "c", "v": 9}])
        yield Pipeline(connection)
