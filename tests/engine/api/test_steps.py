"""Each result is checked at several batch sizes; windows and joins against plain Python on seeded records."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import TypedDict

import polars as pl
import pytest

from rsqldb_engine import Error, Pipeline, per_batch, per_record

START = datetime(2025, 1, 1)


def at(seconds):
    return START + timedelta(seconds=seconds)


@pytest.fixture(params=[1, 7, None], ids=lambda rows: f"batches of {rows}")
def pipeline(request):
    return Pipeline(max_rows=request.param)


def events(seed, count=24):
    """Out of order by less than 5 s."""
    rng = random.Random(seed)
    return [{"k": rng.choice("abc"), "v": rng.randint(1, 9), "ts": at(n * 2 + rng.randint(0, 4))} for n in range(count)]


def timed(pipeline, records):
    return pipeline.from_iterable(records, time="ts", delay="5 s")


def rows(stream):
    return Counter(stream.collect().rows())


def number(record) -> int:
    return int(record["text"])


WAYS_TO_PARSE = {
    "expression": pl.col("text").cast(pl.Int64),
    "batch": per_batch(lambda frame: frame["text"].cast(pl.Int64), int),
    "annotated": number,
    "lambda": per_record(lambda record: int(record["text"]), int),
}


@pytest.mark.parametrize("way", WAYS_TO_PARSE)
def test_a_record_that_raises_is_rejected_alone(pipeline, way):
    texts = pipeline.from_iterable([{"text": text} for text in ("1", "x", "3", "4", "y")])
    assert texts.map(n=WAYS_TO_PARSE[way]).collect().rows() == [("1", 1), ("3", 3), ("4", 4)]
    rejects = pipeline.rejects()
    assert rejects.select("offset", "message").rows() == [(1, "{'text': 'x'}"), (4, "{'text': 'y'}")]
    assert "x" in rejects["reason"][0]


def test_on_error_fail():
    with pytest.raises(Error, match="invalid literal"):
        Pipeline(on_error="fail").from_iterable([{"text": "x"}]).map(n=number).collect()


@pytest.mark.parametrize("odd", [pl.col("v") % 2 == 1, lambda r: r["v"] % 2, per_batch(lambda f: f["v"] % 2 == 1)])
def test_filter(pipeline, odd):
    assert rows(pipeline.from_iterable([{"v": v} for v in range(4)]).filter(odd)) == Counter([(1,), (3,)])


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (pl.col("l").list.eval(pl.element() * 2).list.sum(), 6),
        (pl.col("l").list.len().is_in(pl.lit(pl.Series([2])).implode()), True),
        (pl.col("l").map_elements(len, pl.Int64), 2),
        (pl.lit(1) + 1, 2),
    ],
)
def test_expressions_that_only_look_like_they_span_records(expression, expected):
    assert Pipeline().from_iterable([{"l": [1, 2]}] * 3).map(n=expression).collect()["n"].to_list() == [expected] * 3


class Part(TypedDict):
    place: int
    text: str


def test_map_and_flat_map_spread_records(pipeline):
    def parts(record) -> Iterator[Part]:
        for place, text in enumerate(record["text"].split()):
            yield {"place": place, "text": text}

    stream = pipeline.from_iterable([{"text": "a bc"}, {"text": ""}, {"text": None}]).flat_map(parts)
    stream = stream.map(
        pl.col("place") + 1, per_batch(lambda f: f.select(n=pl.col("text").str.len_chars()), {"n": int})
    )
    assert stream.map(one=pl.lit(1)).select("n", "one", "place", word="text").collect().to_dicts() == [
        {"n": 1, "one": 1, "place": 1, "word": "a"},
        {"n": 2, "one": 1, "place": 2, "word": "bc"},
    ]
    assert pipeline.rejects().height == 1


def test_fields_may_have_any_name(pipeline):
    names = ["_weight", "_origin", "time", "^a$", "*", "value", "start", "a b"]
    stream = pipeline.from_iterable([dict.fromkeys(names, 1)] * 2)
    assert stream.key_by(*names[1:]).sum("_weight").collect().rows() == [(1,) * 7 + (2,)]


def test_branch_and_union(pipeline):
    stream = pipeline.from_iterable([{"v": v} for v in (1, 20, None, 300)])
    large, durability_domain, rest = stream.branch(pl.col("v") > 100, pl.col("v") > 10)
    assert [each.collect()["v"].to_list() for each in (large, durability_domain, rest)] == [[300], [20], [1, None]]
    assert rows(large.union(durability_domain, rest)) == rows(stream)


def fixed(size, every, offset=0):
    def windows(times):
        starts = range(offset - size // every * every - every, 100, every)
        return [(s, s + size) for s in starts if any(s <= time < s + size for time in times)]

    return windows


def sessions(times, gap=4):
    spans = []
    for time in sorted(times):
        spans[-1:] = (
            [(spans[-1][0], time + gap)] if spans and time <= spans[-1][1] else [*spans[-1:], (time, time + gap)]
        )
    return spans


WINDOWS = {
    "tumble": (lambda keyed: keyed.tumble("10 s", offset=timedelta(seconds=3)), fixed(10, 10, 3)),
    "hop": (lambda keyed: keyed.hop("10 s", every="4 s"), fixed(10, 4)),
    "session": (lambda keyed: keyed.session("4 s"), sessions),
}
SUMMARIES = {
    "combinable": (
        lambda groups: groups.aggregate(n=pl.len(), twice=(pl.col("v") * 2).sum(), high=pl.col("v").max()),
        lambda values: (len(values), 2 * sum(values), max(values)),
    ),
    "distinct": (lambda groups: groups.aggregate(kinds=pl.col("v").n_unique()), lambda values: (len(set(values)),)),
    "min": (lambda groups: groups.min(per_record(lambda r: -r["v"], int)), lambda values: (-max(values),)),
    "reduce": (
        lambda groups: groups.reduce(lambda a, b: {**a, "v": a["v"] + b["v"], "ts": None}).map(ts=pl.lit(0)),
        lambda values: (sum(values), 0),
    ),
    "fold": (
        lambda groups: groups.aggregate([], per_record(lambda seen, r: sorted([*seen, r["v"]]), list[int])),
        lambda values: (sorted(values),),
    ),
    "batch fold": (
        lambda groups: groups.aggregate(0, per_batch(lambda total, frame: total + frame["v"].sum(), int)),
        lambda values: (sum(values),),
    ),
}


@pytest.mark.parametrize("summary", SUMMARIES)
@pytest.mark.parametrize("window", WINDOWS)
def test_windows(pipeline, window, summary):
    (cut, spans), (summarize, expect), records = WINDOWS[window], SUMMARIES[summary], events(1)
    expected = []
    for key in "abc":
        own = [((r["ts"] - START).seconds, r["v"]) for r in records if r["k"] == key]
        for start, end in spans([time for time, _ in own]):
            expected.append((key, at(start), at(end), *expect([v for time, v in own if start <= time < end])))
    assert sorted(summarize(cut(timed(pipeline, records).key_by("k"))).collect().rows()) == sorted(expected)


@pytest.mark.parametrize("summary", SUMMARIES)
def test_aggregates_without_a_window(pipeline, summary):
    (summarize, expect), records = SUMMARIES[summary], events(2)
    expected = [(key, *expect([r["v"] for r in records if r["k"] == key])) for key in "abc"]
    assert sorted(summarize(timed(pipeline, records).key_by("k")).collect().rows()) == expected


def test_no_key(pipeline):
    records = events(3)
    whole = timed(pipeline, records).key_by()
    total = sum(record["v"] for record in records)
    assert whole.count().collect().rows() == [(len(records),)]
    assert whole.aggregate(0, per_record(lambda n, r: n + r["v"], int)).collect().rows() == [(total,)]
    for windows in (whole.tumble("1 h"), whole.session("1 h")):
        assert windows.sum("v").collect()["sum"].to_list() == [total]
        assert windows.reduce(lambda a, b: {"v": a["v"] + b["v"]}).collect()["v"].to_list() == [total]


def test_types_of_aggregates():
    records = [{"d": Decimal("1.25"), "f": 1.0, "s": "b"}, {"d": Decimal("2.50"), "f": 3.0, "s": "a"}]
    d, f, s = pl.col("d"), pl.col("f"), pl.col("s")
    result = Pipeline().from_iterable(records).key_by()
    result = result.aggregate(a=d.sum(), b=d.mean(), c=f.var(), d=s.min(), e=(f > 2).sum(), f=s.count(), g=d.max())
    assert result.collect().rows() == [(Decimal("3.75"), 1.875, 2.0, "a", 1, 2, Decimal("2.50"))]


def test_an_aggregate_of_an_aggregate(pipeline):
    records = events(4)
    counts = timed(pipeline, records).key_by("k", "v").count().filter(lambda r: r["count"] < 3)
    expected = Counter(n for n in Counter((r["k"], r["v"]) for r in records).values() if n < 3)
    assert dict(counts.key_by("count").count(name="keys").collect().rows()) == expected


def test_windows_of_windows(pipeline):
    records = events(5)
    small = timed(pipeline, records).key_by("k").tumble("5 s").sum("v").select("sum")
    expected = defaultdict(int)
    for record in records:
        expected[at((record["ts"] - START).seconds // 20 * 20)] += record["v"]
    assert dict(small.key_by().tumble("20 s").sum("sum").select("window_start", "sum").collect().rows()) == expected


def test_late_records_and_those_with_no_time_are_rejected(pipeline):
    times = [at(1), at(12), at(9), None, at(11)]
    stream = pipeline.from_iterable(
        [{"ts": time and time.replace(tzinfo=UTC)} for time in times], time="ts", delay="0 s"
    )
    result = stream.key_by().tumble("10 s").count().select("window_end", "count").collect()
    assert result.rows() == [(at(10).replace(tzinfo=UTC), 1), (at(20).replace(tzinfo=UTC), 2)]
    assert sorted(pipeline.rejects()["offset"]) == [2, 3]


@pytest.mark.parametrize("way", [per_record, per_batch])
def test_a_fold_that_raises_leaves_no_trace(pipeline, way):
    def add(seen, given):
        for value in given["v"] if way is per_batch else [given["v"]]:
            seen.append(value)
            assert value != 2
        return seen

    stream = pipeline.from_iterable([{"k": k, "v": v} for k, v in ["a1", "b2", "a2", "a3"]]).map(pl.col("v").cast(int))
    assert stream.key_by("k").aggregate([], way(add, list[int])).collect().rows() == [("a", [1, 3])]
    assert pipeline.rejects().height == 2


@pytest.mark.parametrize("within", [None, 3])
@pytest.mark.parametrize("how", ["inner", "left", "right", "full"])
def test_joins(pipeline, how, within):
    left, right = events(6, 12), [{**r, "k": r["k"].replace("c", "d")} for r in events(7, 12)]

    def match(a, b):
        return a["k"] == b["k"] and (within is None or abs(a["ts"] - b["ts"]).seconds <= within)

    expected = [(*a.values(), b["v"], b["ts"]) for a in left for b in right if match(a, b)]
    if how in ("left", "full"):
        expected += [(*a.values(), None, None) for a in left if not any(match(a, b) for b in right)]
    if how in ("right", "full"):
        expected += [(b["k"], None, None, b["v"], b["ts"]) for b in right if not any(match(a, b) for a in left)]
    other = timed(pipeline, right).select("v", "ts", id="k").key_by("id")
    joined = timed(pipeline, left).key_by("k").join(other, how=how, within=within and f"{within} s")
    assert joined.schema.names() == ["k", "v", "ts", "v_right", "ts_right"]
    assert rows(joined) == Counter(expected)
    if within:
        windows = joined.key_by().tumble("2 s").count().collect()
        assert windows["count"].sum() == len(expected)
        assert windows["window_end"].is_unique().all()


def test_lookup_reads_its_table_first(pipeline):
    names = pipeline.from_iterable([{"k": "a", "name": "old"}, {"k": "b", "name": "B"}, {"k": "a", "name": "A"}])
    records = events(8)
    named = timed(pipeline, records).key_by("k").lookup(names.key_by("k"), how="left")
    result = named.key_by("name").tumble("1 h").count().select("name", "count").collect()
    assert dict(result.rows()) == Counter({"a": "A", "b": "B"}.get(r["k"]) for r in records)


class Holder:
    pass


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: s.filter(pl.col("vv") > 1), "no field 'vv'; did you mean 'v'"),
        (lambda s: s.filter(pl.col("v")), "true or false"),
        (lambda s: s.map(n=pl.col("v").cum_sum()), "depend on the batch"),
        (lambda s: s.map(n=pl.col("v") - pl.col("v").mean()), "depend on the batch"),
        (lambda s: s.map(n=pl.len() + 1), "depend on the batch"),
        (lambda s: s.map(n=pl.col("v").max()), "depend on the batch"),
        (lambda s: s.map(n=pl.int_range(pl.len())), "depend on the batch"),
        (lambda s: s.map(pl.all()), "several fields"),
        (lambda s: s.to_topic(""), "name of a topic"),
        (lambda s: s.map(n=pl.col("v").str.split(" ")), "cannot be computed"),
        (lambda s: s.map(n=lambda r: 1), "per_record"),
        (lambda s: s.map(number), "needs a name"),
        (lambda s: s.map(n=3), "a function is needed"),
        (lambda s: s.flat_map(n=number), "needs a list"),
        (lambda s: s.key_by("x"), "no field 'x'"),
        (lambda s: s.key_by(pl.col("k")), "a computed key needs a name"),
        (lambda s: s.key_by("k").sum("k"), "no sum of values of type String"),
        (lambda s: s.key_by("k").count(name="k"), "already has a field k"),
        (lambda s: s.key_by("k").aggregate(m=pl.col("v").median()), "cannot be kept up to date"),
        (lambda s: s.key_by("k").aggregate(Holder(), number), "state cannot hold a Holder"),
        (lambda s: s.key_by("k").tumble(60), "timedelta or a text"),
        (lambda s: s.key_by("k").tumble("0 s"), "above zero"),
        (lambda s: s.key_by("k").tumble("1 month"), "length of time"),
        (lambda s: s.key_by("k").hop("1 d", every="1 ms"), "at most 100,000 windows"),
        (lambda s: s.key_by("k").count().key_by().tumble("1 s"), "takes records back"),
        (lambda s: s.key_by("k").join(s.key_by("k")).key_by().tumble("1 s"), "needs event time"),
        (lambda s: s.key_by("k").join(s.key_by("v")), "same types"),
        (lambda s: s.key_by("k").join(s), "KeyedStream of the same pipeline"),
        (lambda s: s.union(s.select("k")), "same fields"),
        (lambda s: s.key_by("k").count().select("count").to_topic("t"), "has no key"),
        (lambda s: s.to_file("x.csv", options={"csv.headers": "true"}), "did you mean 'csv.header'"),
    ],
)
def test_mistakes_are_named_at_once(mistake, message):
    with pytest.raises(Error, match=message):
        mistake(timed(Pipeline(), events(0, 2)))


@pytest.mark.parametrize("key", [lambda record: record["k"], pl.col("k"), ["k"]])
def test_a_key_that_is_no_name_is_told_how_to_get_one(key):
    with pytest.raises(Error, match=r"key_by\(name=f\)"):
        Pipeline().from_iterable([{"k": "a"}]).key_by(key)
