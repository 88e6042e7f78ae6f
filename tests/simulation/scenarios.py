"""The jobs that the simulation runs, over the topics `a` and `b` and the small table `names`."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from rsqldb.common.errors import SqlText
from rsqldb.sql import planner
from rsqldb.sql.ir.relations import Table, TableColumn, Watermark
from rsqldb.sql.parser.type_names import parse_type


def table(name, columns, **more):
    declared = [TableColumn(column, parse_type(SqlText.of(type_))) for column, type_ in columns.items()]
    return Table(name, (*declared, TableColumn("pt", None, SqlText.of("PROCTIME()"))), **more)


EVENT = {"id": "BIGINT", "k": "STRING", "v": "INT", "ts": "TIMESTAMP(3)"}
WATERMARK = Watermark("ts", SqlText.of("ts - INTERVAL '2' SECOND"))
INPUTS = {
    "a": table("a", EVENT, watermark=WATERMARK),
    "b": table("b", EVENT, watermark=WATERMARK),
    "names": table("names", {"k": "STRING", "name": "STRING"}),
}


class Tables(dict):
    def find(self, name):
        return self.get(name.lower())

    def names(self):
        return self.keys()


@dataclass(frozen=True)
class Scenario:
    queries: dict[str, str]
    """Each job's query, by the name of the job and of its topic. A later one may read an earlier one's."""
    upserts: bool = False
    """Write an updating result under its key, and not as a changelog."""
    by_clock: bool = False
    """The result depends on when the steps ran."""
    settings: dict[str, str] = field(default_factory=lambda: {"watermark.idle-timeout": "0 s"})

    @cached_property
    def plans(self):
        tables, settings, plans = Tables(INPUTS), planner.PlanSettings(), {}
        for name, text in self.queries.items():
            query = SqlText.of(text)
            shape = planner.shape_of(query, tables, settings)
            sink = Table(name, tuple(TableColumn(*column) for column in shape.columns.items()))
            if shape.updating and self.upserts:
                sink = replace(sink, primary_key=shape.key)
            elif shape.updating:
                sink = replace(sink, options={"format": "debezium-json"}, changelog=True)
            tables[name] = sink
            plans[name] = planner.plan_inserts([planner.Insert(sink, (), query)], tables, settings)
        return plans

    @property
    def inputs(self):
        return sorted({table.name for plan in self.plans.values() for table in plan.tables} & set(INPUTS))


def windowed(function, time, *sizes_s):
    sizes = ", ".join(f"INTERVAL '{size}' SECOND" for size in sizes_s)
    return (
        f"SELECT k, window_start, window_end, COUNT(*) AS n, SUM(v) AS total "
        f"FROM TABLE({function}(TABLE a{' PARTITION BY k' * (function == 'SESSION')}, DESCRIPTOR({time}), {sizes})) "
        "GROUP BY k, window_start, window_end"
    )


SCENARIOS = {
    "filter": Scenario({"out": "SELECT id, 100 / v AS share FROM a WHERE k <> 'k0'"}),
    "upserts": Scenario({"out": "SELECT k, COUNT(DISTINCT v) AS n, MAX(v) AS most FROM a GROUP BY k"}, upserts=True),
    "withdrawn rejects": Scenario({"out": "SELECT k, 10 / MOD(COUNT(*), 3) AS odd FROM a GROUP BY k"}),
    "outer join": Scenario({"out": "SELECT a.id, b.id AS other FROM a LEFT JOIN b ON a.k = b.k AND a.v = b.v"}),
    "interval join": Scenario(
        {
            "out": "SELECT a.id, b.id AS other FROM a LEFT JOIN b ON a.k = b.k "
            "AND b.ts BETWEEN a.ts AND a.ts + INTERVAL '3' SECOND"
        }
    ),
    "lookup": Scenario({"out": "SELECT id, name FROM a JOIN names FOR SYSTEM_TIME AS OF a.pt AS n ON a.k = n.k"}),
    "hop": Scenario({"out": windowed("HOP", "ts", 5, 10)}),
    "session": Scenario({"out": windowed("SESSION", "ts", 3)}),
    "cascade": Scenario(
        {
            "out": "SELECT window_start, MAX(n) AS most FROM TABLE(TUMBLE(TABLE ("
            "SELECT window_time AS t, COUNT(*) AS n FROM TABLE(TUMBLE(TABLE a, DESCRIPTOR(ts), INTERVAL '2' SECOND)) "
            "GROUP BY window_start, window_end, window_time"
            "), DESCRIPTOR(t), INTERVAL '8' SECOND)) GROUP BY window_start, window_end"
        }
    ),
    "top-n": Scenario(
        {
            "out": "SELECT k, id, place FROM "
            "(SELECT *, ROW_NUMBER() OVER (PARTITION BY k ORDER BY v DESC, id) AS place FROM a) WHERE place <= 2"
        }
    ),
    "over": Scenario({"out": "SELECT id, SUM(v) OVER (PARTITION BY k ORDER BY ts) AS running FROM a"}),
    "chain": Scenario(
        {
            "middle": "SELECT k, COUNT(*) AS n FROM a GROUP BY k",
            "out": "SELECT n, COUNT(*) AS keys_with_n FROM middle GROUP BY n",
        }
    ),
    "processing time": Scenario({"out": windowed("TUMBLE", "pt", 2)}, by_clock=True),
    "changing lookup": Scenario(
        {"out": "SELECT a.id, b.v FROM a LEFT JOIN b FOR SYSTEM_TIME AS OF a.pt ON a.k = b.k"}, by_clock=True
    ),
    "idle shards": Scenario(
        {"out": windowed("TUMBLE", "ts", 5)}, by_clock=True, settings={"watermark.idle-timeout": "1 s"}
    ),
}
