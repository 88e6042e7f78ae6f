"""Parses a script's text into statements."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lark import Token, Transformer, v_args
from lark.exceptions import VisitError

from rsqldb.common.errors import SqlError, SqlText
from rsqldb.sql.parser import grammar, lexer, namespaces, placeholders
from rsqldb.sql.parser import statements as s


def parse_script(
    text: str,
    file: str = "<sql>",
    variables: Mapping[str, str] | None = None,
    literals: Mapping[str, str] | None = None,
    parameters: Sequence[str] = (),
) -> list[s.Statement]:
    return parse_statements(placeholders.fill(lexer.prepare(text, file), variables or {}, literals or {}, parameters))


def parse_statements(script: SqlText) -> list[s.Statement]:
    """For text that has no variables or parameters to fill in."""
    pieces = _pieces(namespaces.without_qualifiers(script))
    return [
        _gather_set(piece, body, pieces) if isinstance(body, _SetStart) else _statement(piece, body)
        for piece, body in pieces
    ]


@dataclass(frozen=True)
class _SetStart:
    inserts: tuple[s.InsertInto, ...]
    explained: bool = False


class _SetEnd:
    pass


@dataclass(frozen=True)
class _Options:
    pairs: s.Pairs


@dataclass(frozen=True)
class _Distribution:
    """It only spreads rows over a table's storage, so nothing is kept of it."""

    columns: tuple[SqlText, ...]


def _pieces(script: SqlText) -> Iterator[tuple[SqlText, Any]]:
    builder = _Builder(script)
    for words in lexer.split(script):
        start, end = lexer.start_of(words[0]), lexer.end_of(words[-1])
        try:
            yield SqlText(script.text[start:end], script.place(start)), builder.transform(grammar.parse(words, script))
        except VisitError as wrapper:
            raise wrapper.orig_exc from None


def _statement(text: SqlText, body: Any) -> s.Statement:
    if isinstance(body, _SetEnd):
        raise SqlError("this END closes no statement set", text.start)
    return s.Statement(text, s.Inserts((body,)) if isinstance(body, s.InsertInto) else body)


def _gather_set(first: SqlText, start: _SetStart, pieces: Iterator[tuple[SqlText, Any]]) -> s.Statement:
    inserts = list(start.inserts)
    for piece, body in pieces:
        if isinstance(body, s.InsertInto):
            inserts.append(body)
        elif isinstance(body, _SetEnd) and inserts:
            text = SqlText(first.start.script[first.start.offset : piece.start.offset + len(piece.text)], first.start)
            work = s.Inserts(tuple(inserts))
            return s.Statement(text, s.Explain(work) if start.explained else work)
        else:
            raise SqlError("a statement set holds INSERT statements, at least one, and nothing else", piece.start)
    raise SqlError("this statement set has no END", first.start)


@v_args(inline=True)
class _Builder(Transformer[Token, Any]):
    """One method for each rule of grammar.lark."""

    def __init__(self, script: SqlText) -> None:
        super().__init__()
        self._script = script

    def __default_token__(self, token: Token) -> SqlText:
        return SqlText(str(token), self._script.place(lexer.start_of(token)))

    def __default__(self, rule: str, children: list[Any], meta: Any) -> Any:
        """A rule with no method is a list, or a flag where it has no parts."""
        return tuple(children) or True

    def select(self, query: SqlText, emit: bool | None) -> s.Select:
        return s.Select(query, bool(emit))

    def insert(self, table: SqlText, hint: Any, targets: Any, query: SqlText, emit: bool | None) -> s.InsertInto:
        names, types = zip(*targets, strict=True) if targets else ((), ())
        return s.InsertInto(table, hint[0] if hint else (), names, types, s.Select(query, bool(emit)))

    def begin_set(self, *inserts: s.InsertInto) -> _SetStart:
        return _SetStart(inserts)

    def explained_set(self, insert: s.InsertInto) -> _SetStart:
        return _SetStart((insert,), explained=True)

    def end_set(self) -> _SetEnd:
        return _SetEnd()

    def explain(self, work: s.Select | s.InsertInto | _SetStart) -> s.Explain | _SetStart:
        if isinstance(work, _SetStart):
            return work
        return s.Explain(work if isinstance(work, s.Select) else s.Inserts((work,)))

    def create_table(self, *parts: Any) -> s.CreateTable:
        (replaces, temporary), (if_absent, name), elements, clauses, origin = parts
        found = [*(elements or ()), *clauses, origin]
        comments = [part["comment"] for part in found if isinstance(part, dict)]
        likes = [part for part in found if isinstance(part, s.Like)]
        if len(comments) > 1 or len(likes) > 1:
            raise SqlError("a table takes one COMMENT and one LIKE", name.start)
        declared = {part.name.text.casefold() for part in found if isinstance(part, s.Column)}
        for column in (column for part in found if isinstance(part, _Distribution) for column in part.columns):
            if declared and not (origin or likes) and column.text.casefold() not in declared:
                raise SqlError(f"{name.text} has no column {column.text}", column.start)
        return s.CreateTable(
            s.Creation(name, bool(replaces), bool(temporary), bool(if_absent), next(iter(comments), None)),
            tuple(part for part in found if isinstance(part, s.Element)),
            tuple(pair for part in found if isinstance(part, _Options) for pair in part.pairs),
            next(iter(likes), None),
            origin if isinstance(origin, s.Select) else None,
        )

    def create_view(self, *parts: Any) -> s.CreateView:
        (replaces, temporary), (if_absent, name), columns, comment, select = parts
        if select.emit_changes:
            reason = "EMIT CHANGES belongs to the query that reads a view, not to the view"
            raise SqlError(reason, select.query.place(len(select.query.text) + 1))
        creation = s.Creation(name, bool(replaces), bool(temporary), bool(if_absent), comment and comment["comment"])
        return s.CreateView(creation, columns or (), select.query)

    def create_materialized_view(self, *parts: Any) -> s.Body:
        (replaces, temporary), (if_absent, name), columns, comment, select = parts
        creation = s.Creation(name, bool(replaces), bool(temporary), bool(if_absent), comment and comment["comment"])
        return s.CreateMaterializedView(creation, columns or (), select)

    def drop_relation(
        self, temporary: bool | None, kind: Any, if_present: bool | None, name: SqlText, behaviour: Any
    ) -> s.Body:
        cascade = bool(behaviour) and behaviour[0].text == "CASCADE"
        return s.DropRelation(name, kind[0].text.lower(), bool(temporary), bool(if_present), cascade)

    def create_index(self, if_absent: bool | None, name: SqlText | None, table: SqlText, *columns: SqlText) -> s.Body:
        return s.CreateIndex(name, table, columns, bool(if_absent))

    def drop_index(self, if_present: bool | None, name: SqlText) -> s.Body:
        return s.DropIndex(name, bool(if_present))

    def refresh_view(self, name: SqlText) -> s.Body:
        return s.RefreshView(name)

    def rename_view(self, if_present: bool | None, name: SqlText, new_name: SqlText) -> s.Body:
        return s.RenameView(name, bool(if_present), new_name)

    def delete_rows(self, table: SqlText, condition: SqlText | None) -> s.Body:
        return s.ChangeRows("DELETE", table, (), condition)

    def update_rows(self, table: SqlText, assignments: s.Pairs, condition: SqlText | None) -> s.Body:
        return s.ChangeRows("UPDATE", table, assignments, condition)

    def truncate(self, table: SqlText) -> s.Body:
        return s.ChangeRows("TRUNCATE", table)

    def create_function(self, *parts: Any) -> s.Body:
        (replaces, temporary), (if_absent, name), path, language = parts
        return s.CreateFunction(
            s.Creation(name, bool(replaces), bool(temporary), bool(if_absent), None), path, language
        )

    def drop_function(self, temporary: bool | None, if_present: bool | None, name: SqlText) -> s.Body:
        return s.DropFunction(name, bool(temporary), bool(if_present))

    def alter_table(self, if_present: bool | None, name: SqlText, change: s.Change) -> s.AlterTable:
        return s.AlterTable(name, bool(if_present), change)

    def clauses(self, *clauses: Any) -> tuple[Any, ...]:
        return clauses

    def column(self, name: SqlText, kind: SqlText | dict[str, Any], *traits: dict[str, Any]) -> s.Column:
        given = {"type": kind} if isinstance(kind, SqlText) else kind
        for trait in traits:
            if given.keys() & trait.keys():
                raise SqlError(f"the column {name.text} says the same thing twice", name.start)
            given = given | trait
        if "metadata" in given:
            given["metadata"] = given["metadata"] or name
        return s.Column(name, **given)

    def computed(self, expression: SqlText) -> dict[str, Any]:
        return {"computed": expression}

    def comment(self, text: SqlText) -> dict[str, Any]:
        return {"comment": text.text}

    def not_null(self) -> dict[str, Any]:
        return {"not_null": True}

    def nullable(self) -> dict[str, Any]:
        return {"not_null": False}

    def key_trait(self, constraint: SqlText | None) -> dict[str, Any]:
        return {"primary_key": True}

    def metadata(self, key: SqlText | None, virtual: bool | None) -> dict[str, Any]:
        return {"metadata": key, "virtual": bool(virtual)}

    def primary_key(self, constraint: SqlText | None, columns: tuple[SqlText, ...]) -> s.PrimaryKey:
        return s.PrimaryKey(columns)

    def watermark(self, column: SqlText, expression: SqlText) -> s.WatermarkFor:
        return s.WatermarkFor(column, expression)

    def properties(self, pairs: s.Pairs = ()) -> _Options:
        return _Options(pairs)

    def partitioned_by(self, names: tuple[SqlText, ...]) -> _Options:
        """The clause is another spelling of the option `partition.keys`."""
        place = names[0].start
        return _Options(((SqlText("partition.keys", place), SqlText(",".join(name.text for name in names), place)),))

    def distributed(self, *parts: Any) -> _Distribution:
        return _Distribution(parts[0] if isinstance(parts[0], tuple) else ())

    def namespace(self, words: tuple[SqlText], *parts: Any) -> s.Body:
        name = next(part for part in parts if isinstance(part, SqlText))
        return s.Namespace(words[0].text, name, parts[-1].pairs if isinstance(parts[-1], _Options) else ())

    def like(self, table: SqlText, *rules: tuple[SqlText, SqlText]) -> s.Like:
        return s.Like(table, rules)

    def rename_table(self, name: SqlText) -> s.Change:
        return s.RenameTable(name)

    def rename_column(self, old: SqlText, new: SqlText) -> s.Change:
        return s.RenameColumn(old, new)

    def add_elements(self, elements: tuple[s.Element, ...]) -> s.Change:
        return s.PutElements(elements, modify=False)

    def modify_elements(self, elements: tuple[s.Element, ...]) -> s.Change:
        return s.PutElements(elements, modify=True)

    def first(self, column: s.Column) -> s.Column:
        return replace(column, first=True)

    def after(self, column: s.Column, other: SqlText) -> s.Column:
        return replace(column, after=other)

    def drop_columns(self, names: tuple[SqlText, ...]) -> s.Change:
        return s.DropElements(names)

    def drop_primary_key(self) -> s.Change:
        return s.DropElements(primary_key=True)

    def drop_watermark(self) -> s.Change:
        return s.DropElements(watermark=True)

    def set_options(self, pairs: s.Pairs) -> s.Change:
        return s.ChangeOptions(given=pairs)

    def reset_options(self, *keys: SqlText) -> s.Change:
        return s.ChangeOptions(removed=keys)

    def set(self, pair: tuple[SqlText, SqlText] | None) -> s.Body:
        return s.Set(*pair) if pair else s.Show("SETTINGS")

    def reset(self, key: SqlText | None) -> s.Body:
        return s.Reset(key)

    def show(self, listing: tuple[SqlText], pattern: SqlText | None) -> s.Body:
        return s.Show(listing[0].text, pattern.text if pattern else None)

    def show_create(self, name: SqlText) -> s.Body:
        return s.Describe(name, as_sql=True)

    def describe(self, name: SqlText) -> s.Body:
        return s.Describe(name)

    def create_topic(self, if_absent: bool | None, name: SqlText, options: _Options | None) -> s.Body:
        return s.CreateTopic(name, bool(if_absent), options.pairs if options else ())

    def alter_topic(self, name: SqlText, options: s.Pairs) -> s.Body:
        return s.AlterTopic(name, options)

    def drop_topic(self, if_present: bool | None, name: SqlText) -> s.Body:
        return s.DropTopic(name, bool(if_present))

    def describe_topic(self, name: SqlText) -> s.Body:
        return s.DescribeTopic(name)

    def cancel_query(self, id_: SqlText) -> s.Body:
        return s.CancelQuery(id_)

    def alter_job(self, name: SqlText, settings: s.Pairs) -> s.Body:
        return s.AlterJob(name, settings)

    def stop_job(self, name: SqlText, drain: bool | None) -> s.Body:
        return s.StopJob(name, bool(drain))

    def resume_job(self, name: SqlText, skip: bool | None) -> s.Body:
        return s.ResumeJob(name, bool(skip))

    def drop_job(self, if_present: bool | None, name: SqlText) -> s.Body:
        return s.DropJob(name, bool(if_present))

    def explain_job(self, name: SqlText) -> s.Body:
        return s.ExplainJob(name)

    def delete_rejects(self, name: SqlText) -> s.Body:
        return s.DeleteRejects(name)

    def replay_rejects(self, name: SqlText) -> s.Body:
        return s.ReplayRejects(name)

    def rewind_job(self, name: SqlText, moment: tuple[SqlText, ...], confirm: bool | None) -> s.Body:
        given = {moment[0].text: moment[-1]}
        return s.RewindJob(name, given.get("OFFSET"), given.get("TIMESTAMP"), bool(confirm))
