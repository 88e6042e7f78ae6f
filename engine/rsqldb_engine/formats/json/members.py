"""Finding named members in objects."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import polars as pl

from rsqldb_engine import native
from rsqldb_engine.formats.json.text import texts
from rsqldb_engine.formats.json.tokenizer import OBJECT, ParseStatus, faults_of, find_items
from rsqldb_engine.formats.parsed import Faults, moved
from rsqldb_engine.formats.protocols import MAX_NESTING
from rsqldb_engine.formats.spans import Spans, cut
from rsqldb_storage.common.values import Bytes, Integers, Mask, Values

_MAX_LEARNED_NAMES = 1024
_MAX_LEARNED_BYTES = 256


@dataclass(frozen=True)
class Members:
    values: list[Spans]
    """For each name, its value in each document; an empty span where there is none."""
    blank: Mask
    faults: Faults


def find_members(data: Bytes, documents: Spans, names: tuple[str, ...]) -> Members:
    """A name matches in any letter case. Of several matches the exact one counts, and then the last."""
    wanted, count = _wanted(names), len(documents)
    starts, ends = np.zeros((2, len(names), count), np.int64)
    values = [Spans(*bounds) for bounds in zip(starts, ends, strict=True)]
    verdicts = np.full(count, ParseStatus.SOUND if native.library else ParseStatus.UNDECIDED, np.uint8)
    if native.library:
        spelled, meanings = wanted.spellings
        native.call(
            "find_members",
            *(data, len(data), documents.starts, documents.ends, count, MAX_NESTING),
            *(spelled.data, spelled.offsets, meanings, len(spelled), len(names)),
            *(np.zeros(len(names), np.int64), starts, ends, verdicts),
        )
    blank, faults = verdicts == ParseStatus.BLANK, faults_of(verdicts)
    if not len(left := (verdicts == ParseStatus.UNDECIDED).nonzero()[0]):
        return Members(values, blank, faults)
    items = find_items(data, documents[left], OBJECT)
    blank[left] = items.blank
    if names and len(items.owners):
        meanings = wanted.meanings(texts(data, items.names))
        wanted.learn(data, items.names, meanings)
        for meaning in sorted(np.unique(meanings[meanings >= 0]).tolist(), key=lambda meaning: meaning % 2):
            chosen = (meanings == meaning).nonzero()[0]
            values[meaning // 2][left[items.owners[chosen]]] = items.values[chosen]
    return Members(values, blank, faults + moved(items.faults, left))


class _Wanted:
    """Some names. What a given name means is twice the place of its match, plus one if that is exact; or else -1."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = pl.Series(names, dtype=pl.String)
        self._lowered = _lowered(self._names)
        self._loosely = [(_spelled(name), 2 * place) for place, name in enumerate(self._lowered)]
        self._keep({_spelled(name): 2 * place + 1 for place, name in reversed(list(enumerate(names)))})

    def meanings(self, given: pl.Series) -> Integers:
        distinct = given.unique().drop_nulls()
        exactly, loosely = _places(distinct, self._names), _places(_lowered(distinct), self._lowered)
        meanings = (2 * exactly + 1).fill_null(2 * loosely).fill_null(-1)
        return given.replace_strict(distinct, meanings, default=-1, return_dtype=pl.Int64).to_numpy()

    def learn(self, data: Bytes, given: Spans, meanings: Integers) -> None:
        """The scanner knows letter case in ASCII alone, and no escapes. It is told the other names as they turn up."""
        if native.library and (room := _MAX_LEARNED_NAMES - len(self._known)) > 0:
            names = pl.Series(cut(data, Spans(given.starts + 1, given.ends - 1)))
            is_news = names.str.contains(r"[^ -~]|\\") & (names.str.len_bytes() <= _MAX_LEARNED_BYTES)
            news = pl.DataFrame({"name": names, "meaning": meanings}).filter(is_news).unique().head(room)
            self._keep(self._known | dict(news.iter_rows()))

    def _keep(self, known: dict[str, int]) -> None:
        pairs = [*self._loosely, *known.items()]
        self._known = known
        self.spellings = Values.from_list(name for name, _ in pairs), np.array([code for _, code in pairs], np.int64)


_wanted = lru_cache(maxsize=256)(_Wanted)


def _spelled(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _lowered(names: pl.Series) -> pl.Series:
    """Letter by letter, which Polars does not do."""
    import pyarrow.compute as pc

    return pl.Series(pc.utf8_lower(names.to_arrow(compat_level=pl.CompatLevel.oldest())))


def _places(given: pl.Series, names: pl.Series) -> pl.Series:
    first = names.is_first_distinct()
    return given.replace_strict(names.filter(first), first.arg_true(), default=None, return_dtype=pl.Int64)
