"""Any JSON documents, checked token by token, all at once."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import polars as pl

from rsqldb_engine.formats.json.lexed import Lexed
from rsqldb_engine.formats.parsed import Faults, faults_at
from rsqldb_engine.formats.protocols import MAX_NESTING
from rsqldb_engine.formats.spans import Spans, ranges
from rsqldb_storage.common.values import Bytes, Integers, Mask

# The kinds of token. Those from OBJECT on give a document its structure; NAME and the array's comma need context.
_SPACE, _BARE, _STRING, _NAME, _COLON, OBJECT, ARRAY, _OBJECT_END, _ARRAY_END, _COMMA, _ARRAY_COMMA, END = range(12)

_KINDS = np.full(256, _BARE, np.uint8)
_KINDS[list(b" \t\r\n:{[}],")] = [*[_SPACE] * 4, _COLON, OBJECT, ARRAY, _OBJECT_END, _ARRAY_END, _COMMA]
_STEPS = np.zeros(16, np.int64)
_STEPS[[OBJECT, ARRAY, _OBJECT_END, _ARRAY_END]] = 1, 1, -1, -1

_VALUE_STARTS = [_BARE, _STRING, OBJECT, ARRAY]
_MAY_FOLLOW = np.zeros((16, 16), np.bool_)
_MAY_FOLLOW[np.ix_([END, _COLON, ARRAY, _ARRAY_COMMA], _VALUE_STARTS)] = True
_MAY_FOLLOW[np.ix_([_BARE, _STRING, _OBJECT_END, _ARRAY_END], range(_OBJECT_END, END + 1))] = True
_MAY_FOLLOW[[OBJECT, OBJECT, ARRAY, _COMMA, _NAME, END], [_NAME, _OBJECT_END, _ARRAY_END, _NAME, _COLON, END]] = True


class ParseStatus(IntEnum):
    """What a document is. Of several faults, the first here counts."""

    SOUND = 0
    BLANK = 1
    UNCLOSED = 2
    TOO_DEEP = 3
    UNBALANCED = 4
    INVALID = 5
    OTHER_KIND = 6
    UNDECIDED = 7


_REASONS = pl.Series(
    [
        "not valid JSON: a string is not closed",
        f"the JSON is nested more than {MAX_NESTING} deep",
        "not valid JSON: its brackets do not match; a value must be on one line",
        "not valid JSON, or more than one value",
        "not a JSON object; write one object on each line",
    ]
)


@dataclass(frozen=True)
class Items:
    """The members of the documents that are objects, or the elements of those that are arrays."""

    owners: Integers
    """Each item's document, ascending."""
    names: Spans
    """With their quotes. An element's means nothing."""
    values: Spans
    blank: Mask
    """By document."""
    faults: Faults


@dataclass(frozen=True)
class _Tokens:
    kinds: Bytes
    """Each document's tokens, then its END."""
    spans: Spans
    lasts: Integers
    """Where each document's END is."""

    def owners(self, tokens: Integers) -> Integers:
        return self.lasts.searchsorted(tokens)


def faults_of(verdicts: Bytes) -> Faults:
    if not verdicts.any():
        return []
    faulty = (verdicts > ParseStatus.BLANK) & (verdicts < ParseStatus.UNDECIDED)
    return faults_at(faulty, _REASONS.gather(verdicts[faulty] - ParseStatus.UNCLOSED))


def find_items(data: Bytes, documents: Spans, container: int) -> Items:
    """There must be at least one document. One that is not valid, or not such a container, has no items."""
    text = Lexed(data, documents)
    tokens, unclosed = _tokens(text, text.documents)
    marks = (tokens.kinds >= OBJECT).nonzero()[0]
    levels, owners, unbalanced, too_deep = _levels(tokens.kinds[marks])
    sound = ~(unbalanced | too_deep)[owners] & (levels > 0)
    marks, levels, owners = marks[sound], levels[sound], owners[sound]
    invalid = np.zeros(len(documents), np.bool_)
    invalid[tokens.owners(_match_brackets(tokens.kinds, marks, levels))] = True
    invalid[tokens.owners(_misplaced(text, tokens))] = True
    first_kinds = tokens.kinds[np.concatenate(([0], tokens.lasts[:-1] + 1))]
    blank = (first_kinds == END) & ~unclosed
    conditions = [blank, unclosed, too_deep, unbalanced, invalid, first_kinds != container]
    verdicts = np.select(conditions, range(ParseStatus.BLANK, ParseStatus.UNDECIDED)).astype(np.uint8)
    outermost = (levels == 1) & (verdicts == ParseStatus.SOUND)[owners]
    marks, owners = marks[outermost], owners[outermost]
    # An item lies between two neighbouring marks of one document.
    filled = (owners[:-1] == owners[1:]) & (marks[1:] - marks[:-1] > 1)
    owners, firsts, lasts = owners[:-1][filled], marks[:-1][filled] + 1, marks[1:][filled] - 1
    starts, ends, shifts = tokens.spans.starts, tokens.spans.ends, (documents.starts - text.documents.starts)[owners]
    values = Spans(starts[firsts + 2 if container == OBJECT else firsts] + shifts, ends[lasts] + shifts)
    return Items(owners, Spans(starts[firsts] + shifts, ends[firsts] + shifts), values, blank, faults_of(verdicts))


def _tokens(text: Lexed, documents: Spans) -> tuple[_Tokens, Mask]:
    """Also which documents end within a string. Those get no tokens."""
    first_quotes = text.quotes.searchsorted(documents.starts)
    counts = text.quotes.searchsorted(documents.ends) - first_quotes
    unclosed = (counts & 1).astype(np.bool_)
    counts[unclosed] = 0
    quotes = text.quotes[ranges(first_quotes, counts)]
    string_ends = quotes[1::2] + 1
    # Only the gaps between strings are looked at, each with the byte after it: a quote, or the document's end.
    last_gaps = (counts // 2 + 1).cumsum() - 1
    before_string = np.ones(last_gaps[-1] + 1, np.bool_)
    before_string[last_gaps] = False
    gaps = Spans.empty(len(before_string))
    gaps.ends[before_string], gaps.ends[last_gaps] = quotes[::2], documents.ends
    gaps.starts[1:][before_string[:-1]] = string_ends
    gaps.starts[last_gaps - counts // 2] = np.where(unclosed, documents.ends, documents.starts)
    lengths = gaps.ends - gaps.starts + 1
    places = ranges(gaps.starts, lengths)
    kinds = _KINDS.take(text.data[places])
    gap_ends = lengths.cumsum() - 1
    kinds[gap_ends], kinds[gap_ends[last_gaps]] = _STRING, END
    bare = kinds == _BARE
    starts_token = kinds != _SPACE
    starts_token[1:] &= ~(bare[1:] & bare[:-1])
    firsts = starts_token.nonzero()[0]
    kinds, starts = kinds[firsts], places[firsts]
    ends = starts + 1
    ends[(kinds == _STRING).nonzero()[0]] = string_ends
    ends[(kinds == _BARE).nonzero()[0]] = places[(bare[:-1] & ~bare[1:]).nonzero()[0]] + 1
    return _Tokens(kinds, Spans(starts, ends), (kinds == END).nonzero()[0]), unclosed


def _levels(kinds: Bytes) -> tuple[Integers, Integers, Mask, Mask]:
    """For brackets, commas and ENDs: the depth of each one's container, and its document. Then which documents are
    unbalanced, and which too deep."""
    steps = _STEPS.take(kinds)
    lasts = (kinds == END).nonzero()[0]
    firsts = np.concatenate(([0], lasts[:-1] + 1))
    left_open = np.add.reduceat(steps, firsts)
    closing = steps < 0
    steps[lasts] = -left_open
    levels = steps.cumsum() + closing
    owners = np.arange(len(lasts)).repeat(lasts - firsts + 1)
    unbalanced = left_open != 0
    unbalanced[owners[(levels <= 0) & (kinds != END)]] = True
    return levels, owners, unbalanced, np.maximum.reduceat(levels, firsts) > MAX_NESTING


def _match_brackets(kinds: Bytes, marks: Integers, levels: Integers) -> Integers:
    """Tell arrays' commas from objects', in place. Returns the brackets that close the other kind of container."""
    if levels.max(initial=0) > 1:
        marks = marks[levels.astype(np.int16).argsort(kind="stable")]
    # By level, each container's marks are neighbours: its opening, its commas, its closing.
    own = kinds[marks]
    openings = (own <= ARRAY).nonzero()[0]
    in_array = (own[openings] == ARRAY).repeat(np.append(openings[1:], len(own))[: len(openings)] - openings)
    kinds[marks[in_array & (own == _COMMA)]] = _ARRAY_COMMA
    crossed: Integers = marks[((own == _OBJECT_END) & in_array) | ((own == _ARRAY_END) & ~in_array)]
    return crossed


def _misplaced(text: Lexed, tokens: _Tokens) -> Integers:
    """The tokens that cannot follow the one before them, or are no JSON at all."""
    kinds = tokens.kinds
    before = np.concatenate((np.full(1, END, np.uint8), kinds[:-1]))
    kinds += (kinds == _STRING) & ((before == OBJECT) | (before == _COMMA))
    before[1:] = kinds[:-1]
    fits = _MAY_FOLLOW.take(before * np.uint8(16) + kinds)
    bare = (kinds == _BARE).nonzero()[0]
    if len(bare):
        fits[bare] &= text.is_bare_value(tokens.spans[bare])
    return (~fits).nonzero()[0]
