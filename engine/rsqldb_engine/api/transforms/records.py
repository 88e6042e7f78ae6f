"""The stateless transformations: filter, map, flat map and select."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import polars as pl

from rsqldb_engine.api.errors import PipelineError
from rsqldb_engine.api.graph import TIME, StreamInfo, StreamTime, column
from rsqldb_engine.api.transforms.apply import Apply
from rsqldb_engine.api.udf.functions import Calculation, Calculator, calculation, condition
from rsqldb_engine.api.udf.types import Fields, fields_of
from rsqldb_engine.core.expressions import CompiledExpressions
from rsqldb_engine.formats.text.types import instance
from rsqldb_engine.operators.calc import Calc
from rsqldb_engine.operators.union import Union
from rsqldb_engine.operators.unnest import Unnest

_VALUE = "value"
_ELEMENT = "element"


def applied(
    info: StreamInfo, label: str, outputs: Mapping[str, Calculation], keep: Sequence[str] | None = None
) -> StreamInfo:
    """With further columns, which are no fields."""
    kept, labels = list(info.schema) if keep is None else keep, info.labels
    logic = [each.given for each in outputs.values()]
    return info.then(label, lambda: Apply(outputs=outputs, keep=kept, labels=labels), logic=logic)


def filtered(info: StreamInfo, test: Calculator) -> StreamInfo:
    return _where(applied(info, "filter", {_VALUE: condition(test, info.fields)}), pl.col(_VALUE))


def branched(info: StreamInfo, tests: Sequence[Calculator]) -> list[StreamInfo]:
    branches = []
    for test in tests:
        tested = applied(info, "branch", {_VALUE: condition(test, info.fields)})
        branches.append(_where(tested, pl.col(_VALUE)))
        info = _where(tested, pl.col(_VALUE).ne_missing(True))
    return [*branches, info]


def mapped(info: StreamInfo, unnamed: Sequence[Calculator], named: Mapping[str, Calculator]) -> StreamInfo:
    outputs: dict[str, Calculation] = {}
    values: dict[str, pl.Expr] = {}
    fields: dict[str, pl.DataType] = {}
    for name, given in (*((_name_of(given), given) for given in unnamed), *named.items()):
        outputs[result := f"{_VALUE}{len(outputs)}"] = each = calculation(given, info.fields)
        new_values, new_fields = _spread(result, name, each.dtype)
        values |= new_values
        fields.update(new_fields)
    return _with_fields(applied(info, "map", outputs), values, fields) if outputs else info


def flat_mapped(info: StreamInfo, name: str | None, given: Calculator) -> StreamInfo:
    lists = calculation(given, info.fields)
    if not isinstance(lists.dtype, pl.List):
        raise PipelineError(f"flat_map needs a list for each record, but gets the type {lists.dtype}")
    values, fields = _spread(_ELEMENT, name or _name_of(given), instance(lists.dtype.inner))
    keep = [each for each in info.schema if each not in map(column, fields)]
    flat = applied(info, "flat_map", {_VALUE: lists}, keep).then(
        "flatten", lambda: Unnest(array=_VALUE, keep=keep, elements=[_ELEMENT], ordinal=None, outer=False, fields=False)
    )
    return replace(_with_fields(flat, values, fields), key=None)


def selected(info: StreamInfo, names: Mapping[str, str]) -> StreamInfo:
    """`names` gives the old name for each new one."""
    if not names:
        raise PipelineError("select needs at least one field")
    values = dict(zip(map(column, names), map(pl.col, info.columns(names.values())), strict=True))
    renamed = {old: new for new, old in reversed(list(names.items()))}
    has_key = info.key is not None and renamed.keys() >= set(info.key)
    return replace(
        info.derive(f"select {names}", values, [TIME] if info.time else []),
        fields={new: info.fields[old] for new, old in names.items()},
        time=info.time
        and replace(info.time, fields={renamed[old]: at for old, at in info.time.fields.items() if old in renamed}),
        key=tuple(renamed[name] for name in info.key or ()) if has_key else None,
    )


def united(flows: Sequence[StreamInfo]) -> StreamInfo:
    first, *others = flows
    for other in others:
        if dict(other.fields) != dict(first.fields):
            raise PipelineError(f"a union needs the same fields in each stream, not {first.fields} and {other.fields}")
    updating, times, time = any(info.updating for info in flows), [info.time for info in flows if info.time], None
    if len(times) == len(flows):
        lag_us, judged = max(each.lag_us for each in times), all(each.judged for each in times)
        shared = {
            name: at for name, at in times[0].fields.items() if all(each.fields.get(name) == at for each in times)
        }
        time = StreamTime(times[0].dtype, lag_us, judged, any(each.revisable for each in times), shared)
    columns = list(replace(first, time=time).schema)
    node = first.then("union", lambda: Union(columns=columns, updating=updating), *others).node
    revised = updating and all(info.revised or not info.updating for info in flows)
    return StreamInfo(node, first.fields, time, updating, revised=revised)


def _where(info: StreamInfo, test: pl.Expr) -> StreamInfo:
    formula, keep = CompiledExpressions((test,)), list(info.schema)
    return info.then("where", lambda: Calc(condition=formula, outputs=None, keep=keep, labels={}), logic=[test])


def _name_of(given: Calculator | str) -> str | None:
    if isinstance(given, pl.Expr):
        return given.meta.output_name(raise_if_undetermined=False)
    return given if isinstance(given, str) else None


def _spread(source: str, name: str | None, dtype: pl.DataType) -> tuple[dict[str, pl.Expr], Fields]:
    """The fields that a value gives: itself if it has a name, and otherwise those that it has."""
    if name is not None:
        return {name: pl.col(source)}, {name: dtype}
    fields = fields_of(dtype)
    if fields is None:
        raise PipelineError(f"a value of type {dtype} needs a name, as in map(name=function); only a record does not")
    return {each: pl.col(source).struct[place] for place, each in enumerate(fields)}, fields


def _with_fields(info: StreamInfo, values: Mapping[str, pl.Expr], fields: Fields) -> StreamInfo:
    derived = info.derive(f"set {dict(fields)}", {column(name): value for name, value in values.items()}, info.schema)
    key = None if fields.keys() & (info.key or ()) else info.key
    time = info.time and replace(
        info.time, fields={name: at for name, at in info.time.fields.items() if name not in fields}
    )
    return replace(derived, fields={**info.fields, **fields}, key=key, time=time)
