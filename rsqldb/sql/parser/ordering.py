"""Merges the statements of several files into one script, in the order of what they need.

Each file keeps its own order. A statement waits for the other files' statements that define what it names, and then,
unless that is a cycle, for those that write the tables that it reads.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sqlglot import exp

from rsqldb.common.errors import SqlText
from rsqldb.sql.parser import statements as s
from rsqldb.sql.parser.queries import parse_expression, parse_query

Name = tuple[str, str]
"""A kind (relation, function or topic) and a name in folded letter case."""


@dataclass(eq=False)
class Uses:
    """The names in one statement."""

    statement: s.Statement
    defines: set[Name] = field(default_factory=set)
    alters: set[Name] = field(default_factory=set)
    reads: set[Name] = field(default_factory=set)
    writes: set[Name] = field(default_factory=set)
    needs: set[Name] = field(default_factory=set)
    """What it names besides."""


def in_dependency_order(files: Sequence[Sequence[s.Statement]]) -> list[s.Statement]:
    """A SET holds for the rest of its own file only."""
    queues = [deque(map(uses_of, statements)) for statements in files if statements]
    definitions, writers = _predecessors(queues)
    done: set[Uses] = set()
    settings: dict[int, list[s.Statement]] = defaultdict(list)
    ordered, current = [], 0
    while waiting := [at for at in (current, *range(len(queues))) if queues and queues[at]]:
        defined = [at for at in waiting if definitions[queues[at][0]] <= done]
        chosen = next((at for at in defined if writers[queues[at][0]] <= done), (defined or waiting)[0])
        if chosen != current:
            ordered += [s.Statement(SqlText.of("RESET"), s.Reset(None))] * bool(settings[current]) + settings[chosen]
        current = chosen
        done.add(head := queues[current].popleft())
        ordered.append(head.statement)
        if isinstance(head.statement.body, s.Set | s.Reset):
            settings[current].append(head.statement)
    return ordered


def uses_of(statement: s.Statement) -> Uses:
    uses = Uses(statement)
    match body := statement.body:
        case s.CreateTable():
            uses.defines.add(table := _relation(body.creation.name))
            topic = next((value for key, value in body.options if key.text.lower() == "topic"), body.creation.name)
            uses.needs = {("topic", topic.text.casefold()), *([_relation(body.like.table)] if body.like else [])}
            for column in body.elements:
                if isinstance(column, s.Column) and column.computed:
                    uses.needs.update(_functions(parse_expression(column.computed)))
            if body.select:
                uses.writes.add(table)
                _add_query(uses, body.select.query)
        case s.CreateView():
            uses.defines.add(_relation(body.creation.name))
            _add_query(uses, body.query)
        case s.CreateMaterializedView():
            uses.defines.add(_relation(body.creation.name))
            _add_query(uses, body.select.query)
        case s.Inserts():
            for insert in body.inserts:
                uses.writes.add(_relation(insert.table))
                _add_query(uses, insert.select.query)
        case s.Select():
            _add_query(uses, body.query)
        case s.Explain():
            explained = uses_of(s.Statement(statement.text, body.work))
            uses.needs = explained.needs | explained.reads | explained.writes
        case s.CreateFunction():
            uses.defines.add(("function", body.creation.name.text.casefold()))
        case s.CreateTopic():
            uses.defines.add(("topic", body.name.text.casefold()))
        case s.AlterTopic():
            uses.alters.add(("topic", body.name.text.casefold()))
        case s.AlterTable():
            uses.alters.add(_relation(body.name))
            if isinstance(body.change, s.RenameTable):
                uses.defines.add(_relation(body.change.name))
        case s.CreateIndex():
            uses.needs.add(_relation(body.table))
        case s.Describe():
            uses.needs.add(_relation(body.name))
        case _ if isinstance(body, s.JobCommand):  # A job is named after its sink, unless it was given a name.
            uses.reads.add(_relation(body.name))
    return uses


def _predecessors(files: Sequence[Sequence[Uses]]) -> tuple[dict[Uses, set[Uses]], dict[Uses, set[Uses]]]:
    """For each statement, those of other files that define what it names, and those that write what it reads."""
    definers, alterers, writers = (defaultdict[Name, set[Uses]](set) for _ in range(3))
    every = [uses for file in files for uses in file]
    for uses in every:
        for index, names in ((definers, uses.defines), (alterers, uses.alters)):
            for name in names:
                index[name].add(uses)

    def beneath(names: set[Name], through_views: bool) -> set[Name]:
        """With the topics of those that are tables, as two tables may share one."""
        found, unvisited = set(names), list(names)
        while unvisited:
            for definer in definers[unvisited.pop()]:
                topics = {name for name in definer.needs if name[0] == "topic"}
                unvisited += (new := (topics | definer.reads if through_views else topics) - found)
                found |= new
        return found

    for uses in every:
        for name in beneath(uses.writes, through_views=False):
            writers[name].add(uses)
    defined_by, written_by = {}, {}
    for file in files:
        for uses in file:
            named = uses.reads | uses.writes | uses.needs
            before = [*(definers[name] for name in named | uses.alters), *(alterers[name] for name in named)]
            defined_by[uses] = set[Uses]().union(*before).difference(file)
            read = () if isinstance(uses.statement.body, s.CreateView) else beneath(uses.reads, through_views=True)
            written_by[uses] = set[Uses]().union(*(writers[name] for name in read)).difference(file)
    return defined_by, written_by


def _add_query(uses: Uses, query: SqlText) -> None:
    tree = parse_query(query)
    named_queries = {cte.alias.casefold() for cte in tree.find_all(exp.CTE)}
    tables = {table.name.casefold() for table in tree.find_all(exp.Table)}
    uses.reads.update(("relation", name) for name in tables - named_queries)
    uses.needs.update(("relation", name) for name in tables & named_queries)  # One may hide a table that it reads.
    uses.needs.update(_functions(tree))


def _functions(tree: exp.Expr) -> Iterator[Name]:
    return (("function", call.name.casefold()) for call in tree.find_all(exp.Anonymous))


def _relation(name: SqlText) -> Name:
    return "relation", name.text.casefold()
