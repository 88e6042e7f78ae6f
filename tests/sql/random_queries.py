"""Random queries, each in our SQL and in DuckDB's. Every one gives the columns k INT, v INT and s STRING.

Where the two spell a part differently, it is written `«ours|theirs»`.
"""

import re

TABLES = ("a", "b", "upserts", "changes")
TIMED_TABLES = ("clicks", "views")
WINDOW = "window_start, window_end"
TOTAL_ORDER = "k {} NULLS {}, s DESC NULLS LAST, v NULLS FIRST"


def spellings(sql):
    return re.sub(r"«(.*?)\|.*?»", r"\1", sql, flags=re.S), re.sub(r"«.*?\|(.*?)»", r"\1", sql, flags=re.S)


class Queries:
    def __init__(self, random, leaf=None):
        self.random = random
        self.pick = lambda *choices: random.choice(choices)
        self.leaf = leaf or (lambda: f"SELECT k, v, s FROM {self.pick(*TABLES)}")

    def query(self, depth):
        if depth == 0:
            return self.leaf()
        kinds = (self.filter, self.aggregate, self.aggregate, self.join, self.join, self.set_operation, self.top_n)
        kinds += (self.over, self.over, self.subquery, self.subquery, self.limit, self.twice, self.grouping_sets)
        kinds += (self.asof_join, self.left_unnest)
        return self.pick(*kinds)(lambda: f"({self.query(self.random.randrange(depth))})")

    def predicate(self, x):
        number = self.random.randrange(-1, 4)
        return self.pick(
            f"{x}.v > {number}",
            f"{x}.k <> {number}",
            f"{x}.s IS NOT NULL",
            f"({x}.k IS NULL OR {x}.v < {number})",
            f"{x}.s IN ('p', 'q')",
            f"{x}.k <= {x}.v",
        )

    def number(self, x):
        return self.pick(
            f"{x}.v",
            f"{x}.k",
            f"{x}.v + {x}.k",
            f"MOD({x}.v, 3)",
            f"COALESCE({x}.v, 0)",
            f"CASE WHEN {self.predicate(x)} THEN {x}.k ELSE {x}.v END",
        )

    def aggregate_call(self, x, over=""):
        name = self.pick("COUNT", "SUM", "MIN", "MAX", "AVG", None)
        if name is None:
            return self.statistic(x, over)
        argument = (
            "*" if name == "COUNT" and self.pick(True, False) else self.pick("", "", "DISTINCT ") + self.number(x)
        )
        call = f"{name}({argument})" + self.pick("", "", f" FILTER (WHERE {self.predicate(x)})") + over
        return f"CAST(FLOOR({call} * 4 + 0.001) AS INT)" if name == "AVG" else f"CAST({call} AS INT)"

    def statistic(self, x, over):
        number = self.number(x)
        call = self.pick(
            f"MEDIAN({number})",
            f"QUANTILE_CONT({number}, 0.75)",
            f"QUANTILE_DISC({number}, 0.3)",
            f"ARG_MAX({number}, ({number}) * ({number}) * 2 + ({number}))",
            f"COVAR_POP({number}, {x}.k)",
        )
        condition = self.pick("", f" FILTER (WHERE {self.predicate(x)})")
        return f"CAST(FLOOR({call}{condition}{over} * 4 + 0.001) AS INT)"

    def order(self):
        return TOTAL_ORDER.format(self.pick("ASC", "DESC"), self.pick("FIRST", "LAST"))

    def filter(self, source):
        distinct = self.pick("", "", "DISTINCT ")
        return f"SELECT {distinct}k, {self.number('x')} AS v, s FROM {source()} x WHERE {self.predicate('x')}"

    def aggregate(self, source):
        text = self.pick("MIN(s)", "MAX(s)", f"«LISTAGG|STRING_AGG»(s, '' ORDER BY {self.order()})")
        having = self.pick("", "", f" HAVING {self.aggregate_call('x')} > 1")
        k, s, keys = self.pick(("k", text, " GROUP BY k"), ("k", "s", " GROUP BY k, s"), ("MAX(k)", text, ""))
        return f"SELECT {k} AS k, {self.aggregate_call('x')} AS v, {s} AS s FROM {source()} x{keys}{having}"

    def grouping_sets(self, source):
        sets = self.pick("ROLLUP (k, s)", "CUBE (k, s)", "GROUPING SETS ((k), (s), ())")
        value = f"{self.aggregate_call('x')} + CAST(GROUPING(k, s) AS INT)"
        return f"SELECT k, {value} AS v, s FROM {source()} x GROUP BY {sets}"

    def condition(self):
        key = self.pick(
            "x.k = y.k", "x.k = y.k", "x.v = y.k AND x.s = y.s", "x.k IS NOT DISTINCT FROM y.v", "x.v < y.k"
        )
        return f"({key})" + self.pick("", "", " AND x.v <> y.v", *(f" AND {self.predicate(side)}" for side in "xy"))

    def join(self, source, condition=None):
        kind = self.pick("INNER", "INNER", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI")
        sides = "x" if kind in ("SEMI", "ANTI") else "xy"
        where = self.pick("", "", f" WHERE {self.predicate(self.pick(*sides))}")
        columns = f"{self.pick(*sides)}.k, {self.number(sides[-1])} AS v, {self.pick(*sides)}.s"
        return f"SELECT {columns} FROM {source()} x {kind} JOIN {source()} y ON {condition or self.condition()}{where}"

    def asof_join(self, source, time=None):
        """It shows only the right columns on which rows that tie agree."""
        kind, key = self.pick("", "LEFT"), self.pick("", "x.s = y.s AND ", "x.k = y.k AND x.s = y.s AND ")
        test = f"x.{time} {self.pick('>=', '>')} y.{time}" if time else f"x.k {self.pick('>=', '>', '<=', '<')} y.v"
        v = f"CAST(SECOND(y.{time}) AS INT)" if time else "y.v"
        return f"SELECT x.k, {v} AS v, x.s FROM {source()} x ASOF {kind} JOIN {source()} y ON {key}{test}"

    def left_unnest(self, source):
        test = self.pick("e > 1", "e <> x.k", "e IS NULL", self.predicate("x"))
        ours = f"SELECT k, e AS v, s FROM @ x LEFT JOIN UNNEST(ARRAY[x.k, x.v]) AS u (e) ON {test}"
        elements = f"LIST_FILTER([x.k, x.v], lambda e: {test})"
        theirs = f"SELECT k, UNNEST(CASE WHEN LEN({elements}) > 0 THEN {elements} ELSE [NULL] END) AS v, s FROM @ x"
        (our_start, our_end), (their_start, their_end) = ours.split("@"), theirs.split("@")
        return f"«{our_start}|{their_start}»{source()}«{our_end}|{their_end}»"

    def set_operation(self, source):
        operator = self.pick("UNION", "INTERSECT", "EXCEPT") + self.pick("", " ALL")
        return f"SELECT * FROM {source()} x {operator} SELECT * FROM {source()} y"

    def top_n(self, source):
        rank = self.pick("ROW_NUMBER", "RANK", "DENSE_RANK")
        order = self.order() if rank == "ROW_NUMBER" else "v DESC NULLS LAST"
        window = f"{self.pick('', 'PARTITION BY s ', 'PARTITION BY k ')}ORDER BY {order}"
        ranked = f"SELECT *, {rank}() OVER ({window}) AS place FROM {source()} x"
        v, test = self.pick("v", "CAST(place AS INT)"), self.pick("= 1", "<= 2", "< 4", "= 2", "BETWEEN 2 AND 3")
        return f"SELECT k, {v} AS v, s FROM ({ranked}) r WHERE place {test}"

    def over(self, source):
        partition = self.pick("", "PARTITION BY s ", "PARTITION BY k ")
        rows = f" OVER ({partition}ORDER BY {self.order()}"
        by_value = f" OVER ({partition}ORDER BY v {self.pick('ASC', 'DESC')} NULLS {self.pick('FIRST', 'LAST')}"
        start, end = self.pick("UNBOUNDED", 1, 2), self.pick("CURRENT ROW", "1 FOLLOWING", "UNBOUNDED FOLLOWING")
        value = self.pick(
            self.aggregate_call("x", f"{rows} ROWS BETWEEN {start} PRECEDING AND {end})"),
            self.aggregate_call("x", f"{by_value} RANGE BETWEEN {start} PRECEDING AND {end})"),
            self.aggregate_call("x", f"{by_value})"),
            self.aggregate_call("x", f" OVER ({partition})"),
            f"{self.pick('LAG', 'LEAD')}(v, {self.pick(1, 2)}{self.pick('', ', k')}){rows})",
            f"CAST({self.pick('RANK', 'DENSE_RANK')}(){by_value}) AS INT)",
            f"CAST({self.pick('ROW_NUMBER()', 'NTILE(3)')}{rows}) AS INT)",
        )
        return f"SELECT k, {value} AS v, s FROM {source()} x"

    def subquery(self, source):
        correlation = self.pick("x.k = y.k", "x.s = y.s", "x.k < y.k", "(x.k = y.k OR x.v = y.v)", "TRUE", "TRUE")
        rows = f"FROM {source()} y WHERE {correlation}{self.pick('', ' AND ' + self.predicate('y'))}"
        scalar = self.pick(
            f"(SELECT {self.aggregate_call('y')} {rows})",
            f"(SELECT COALESCE(MAX(y.v), 0) + x.k {rows})",
            f"(SELECT y.v {rows} ORDER BY y.v DESC NULLS LAST LIMIT 1)",
            f"(SELECT CAST(COUNT(*) AS INT) {rows} HAVING COUNT(*) < 3)",
        )
        test = self.pick(
            f"{self.pick('', 'NOT ')}EXISTS (SELECT 1 {rows})",
            f"x.v {self.pick('', 'NOT ')}IN (SELECT y.v {rows})",
            f"x.v IN (SELECT MAX(y.v) {rows} GROUP BY y.s)",
            f"x.v {self.pick('>', '<=', '<>')} {self.pick('ANY', 'ALL')} (SELECT y.v {rows})",
            f"EXISTS (SELECT y.v {rows} UNION SELECT z.v FROM {source()} z WHERE z.v = x.k)",
            f"x.v < {scalar}",
        )
        v, where = self.pick(
            ("v", test),
            ("v", f"{test} OR {self.predicate('x')}"),
            (scalar, "TRUE"),
            (f"CASE WHEN {test} THEN 1 WHEN NOT ({test}) THEN 0 END", "TRUE"),
        )
        return f"SELECT k, {v} AS v, s FROM {source()} x WHERE {where}"

    def limit(self, source):
        return f"SELECT * FROM {source()} x ORDER BY {self.order()} LIMIT {self.pick(1, 3)}{self.pick('', ' OFFSET 1')}"

    def twice(self, source):
        name = f"w{self.random.randrange(1000)}"
        return f"WITH {name} AS {source()} {self.pick(self.join, self.set_operation, self.subquery)(lambda: name)}"


class TimedQueries(Queries):
    """Queries on event time, over tables that also have `ts`."""

    def timed(self):
        kinds = self.fixed_windows, self.sessions, self.interval_join, self.over_time, self.temporal_join
        return self.pick(*kinds, self.windows_after_join, lambda: self.asof_join(self.table, "ts"))()

    def table(self):
        table = self.pick(*TIMED_TABLES)
        filtered = f"(SELECT * FROM {table} t WHERE {self.predicate('t')})"
        return self.pick(table, table, filtered, "(SELECT * FROM clicks UNION ALL SELECT * FROM views)")

    def windowed(self, table, time="ts"):
        step, size = self.pick((4, 4), (5, 5), (2, 6), (4, 6), (6, 4), (3, 9))
        kind = "TUMBLE" if step == size else "HOP" if size % step else self.pick("HOP", "CUMULATE")
        lengths = ", ".join(f"INTERVAL '{length}' SECOND" for length in (step, size)[step == size :])
        first, ends = (step, f"{size}, {size + 1}") if kind != "CUMULATE" else (size, f"{step}, {size + 1}, {step}")
        bounds = f"to_timestamp(n * {first})::TIMESTAMP AS window_start, window_start + to_seconds(m) AS window_end"
        bounds += ", window_end - to_milliseconds(1) AS window_time"
        windows = f"(SELECT {bounds} FROM range(-9, 99) r(n), range({ends}) e(m))"
        holds = f"t.{time} >= w.window_start AND t.{time} < w.window_end"
        theirs = f"(SELECT t.k, t.v, t.s, w.* FROM {spellings(table)[1]} t JOIN {windows} w ON {holds})"
        return f"«TABLE({kind}(TABLE {spellings(table)[0]}, DESCRIPTOR({time}), {lengths}))|{theirs}»"

    def fixed_windows(self):
        rows, bounds = self.windowed(self.table()), "window_start, window_end, window_time"
        if self.pick(True, False, False):
            first = f"SELECT k, {self.aggregate_call('x')} AS v, s, window_time FROM {rows} x GROUP BY k, s, {bounds}"
            rows = self.windowed(f"({first})", "window_time")
        label = "CAST(SECOND(window_start) * 100 + SECOND(window_end) AS INT)"
        rank = f"ROW_NUMBER() OVER (PARTITION BY window_start, window_end ORDER BY {self.order()})"
        same_window = "x.window_start = y.window_start AND x.window_end = y.window_end AND x.k = y.k"
        return self.pick(
            f"SELECT {label} AS k, {self.aggregate_call('x')} AS v, s FROM {rows} x GROUP BY s, {WINDOW}",
            f"SELECT {label} AS k, {self.aggregate_call('x')} AS v, MAX(s) AS s FROM {rows} x GROUP BY {bounds}",
            f"SELECT {label} AS k, v, s FROM (SELECT *, {rank} AS place FROM {rows} x) r WHERE place <= 2",
            self.join(lambda: rows, same_window),
        )

    def windows_after_join(self):
        time, bound = self.pick(
            ("GREATEST(x.ts, y.ts)", "TRUE"),
            ("x.ts", "y.ts <= x.ts + INTERVAL '3' SECOND"),
            ("y.ts", "y.ts > x.ts"),
        )
        joined = f"{self.table()} x JOIN {self.table()} y ON x.k = y.k AND {bound}"
        pairs = f"SELECT x.k, y.v, x.s, {time} AS ts FROM {joined}"
        totals = f"CAST(SECOND(window_end) AS INT) AS k, {self.aggregate_call('x')} AS v, s"
        return f"SELECT {totals} FROM {self.windowed(f'({pairs})')} x GROUP BY s, {WINDOW}"

    def sessions(self):
        table, gap = self.table(), self.pick(2, 5)
        pause = f"ts - LAG(ts) OVER (PARTITION BY s ORDER BY ts) > INTERVAL {gap} SECOND"
        breaks = "COUNT(*) FILTER (pause) OVER (PARTITION BY s ORDER BY ts)"
        numbered = f"SELECT *, {breaks} AS n FROM (SELECT *, {pause} AS pause FROM {table})"
        bounds = f"MIN(ts) OVER w AS window_start, MAX(ts) OVER w + INTERVAL {gap} SECOND AS window_end"
        theirs = f"(SELECT *, {bounds} FROM ({numbered}) WINDOW w AS (PARTITION BY s, n))"
        rows = f"«TABLE(SESSION(TABLE {table} PARTITION BY s, DESCRIPTOR(ts), INTERVAL '{gap}' SECOND))|{theirs}»"
        label = "CAST(SECOND(window_start) * 100 + SECOND(window_end) AS INT)"
        return self.pick(
            f"SELECT {label} AS k, {self.aggregate_call('x')} AS v, s FROM {rows} x GROUP BY s, {WINDOW}",
            f"SELECT {label} AS k, v, s FROM {rows} x",
        )

    def interval_join(self):
        before, after = self.pick(0, 2, 5), self.pick(0, 3)
        within = self.pick(
            f"y.ts BETWEEN x.ts - INTERVAL '{before}' SECOND AND x.ts + INTERVAL '{after}' SECOND",
            f"x.ts > y.ts - INTERVAL '{after + 1}' SECOND AND x.ts < INTERVAL '{before}' SECOND + y.ts",
        )
        return self.join(self.table, f"{self.condition()} AND {within}")

    def over_time(self):
        frame = self.pick("", " RANGE BETWEEN INTERVAL '4' SECOND PRECEDING AND CURRENT ROW")
        window = self.pick(f"ORDER BY ts{frame}", f"ORDER BY ts, {self.order()} ROWS 2 PRECEDING")
        value = self.aggregate_call("x", f" OVER ({self.pick('', 'PARTITION BY s ')}{window})")
        return f"SELECT k, {value} AS v, s FROM {self.table()} x"

    def temporal_join(self):
        kind, extra = self.pick("INNER", "LEFT"), self.pick("", f" AND {self.predicate('y')}")
        latest = "(SELECT * FROM views w WHERE w.k = x.k AND w.ts <= x.ts ORDER BY ts DESC, rowid DESC LIMIT 1)"
        probe = self.table()
        theirs = f"SELECT x.rowid_, y.* FROM p x, LATERAL {latest} y"
        ours = f"SELECT x.k, y.v, x.s FROM {probe} x {kind} JOIN views FOR SYSTEM_TIME AS OF x.ts y ON x.k = y.k{extra}"
        numbered = f"WITH p AS MATERIALIZED (SELECT *, ROW_NUMBER() OVER () AS rowid_ FROM {probe})"
        return (
            f"«{ours}|{numbered} SELECT x.k, y.v, x.s FROM p x {kind} JOIN ({theirs}) y ON x.rowid_ = y.rowid_{extra}»"
        )
