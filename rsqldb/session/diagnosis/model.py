"""A diagnosis as plain data, and as the text of EXPLAIN JOB."""

import textwrap
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from rsqldb.session.diagnosis import words
from rsqldb_engine.core.memory import BUDGET
from rsqldb_engine.core.time import END_OF_TIME
from rsqldb_engine.jobs.handle import counted
from rsqldb_engine.runtime.metrics import inputs_of
from rsqldb_engine.runtime.report import NodeReport
from rsqldb_engine.topology import Node, OperatorNode

_LINE_CHARACTERS = 110


@dataclass(frozen=True)
class Finding:
    cause: str
    """One of the names that the manual lists."""
    node: int | None
    problem: str
    advice: str


@dataclass(frozen=True)
class NodeFacts:
    id: int
    kind: str
    label: str
    inputs: tuple[int, ...]
    keeps: str | None
    rows_in: int
    rows_out: int
    rejected: int
    watermark_ms: int | None
    ended: bool
    state_rows: int
    state_bytes: int
    counts: Mapping[str, int]


@dataclass(frozen=True)
class Diagnosis:
    job: str
    status: str
    error: str | None
    nodes: tuple[NodeFacts, ...]
    findings: tuple[Finding, ...]
    memory_bytes: int = 0
    """What the job holds in the memory of this process."""

    def to_plain(self) -> dict[str, Any]:
        return asdict(self)

    def text(self) -> str:
        topology = "\n".join(line for node in self.nodes for line in _node_lines(node))
        findings = "\n\n".join(map(_paragraph, self.findings)) or "Nothing looks wrong."
        limit = f"the process's limit is {words.size(BUDGET.limit_bytes)}"
        memory = f"\nIn memory: {words.size(self.memory_bytes)}; {limit}." * (self.status in ("running", "retrying"))
        return f"== Job {self.job}: {self.status} ==\n{topology}{memory}\n\n== Diagnosis ==\n{findings}"


def node_facts(place: int, node: Node, report: NodeReport) -> NodeFacts:
    ended = report.watermark_us == END_OF_TIME
    return NodeFacts(
        id=place,
        kind=report.kind,
        label=words.safe_to_show(node.label),
        inputs=inputs_of(node),
        keeps=node.state if isinstance(node, OperatorNode) and node.state != "nothing" else None,
        rows_in=report.rows_in,
        rows_out=report.rows_out,
        rejected=report.rejected,
        watermark_ms=None if ended or report.watermark_us is None else report.watermark_us // 1000,
        ended=ended,
        state_rows=report.state_rows,
        state_bytes=report.state_bytes,
        counts=dict(report.counts),
    )


def _node_lines(node: NodeFacts) -> list[str]:
    head = f"[{node.id}] {node.label}" + " <- " * bool(node.inputs) + ", ".join(f"[{at}]" for at in node.inputs)
    counts = [f"{node.rows_in:,} in", f"{node.rows_out:,} out"]
    others = {"rejected": node.rejected, "unmatched": node.counts.get("unmatched")}
    counts += [f"{count:,} {name}" for name, count in others.items() if count]
    if node.ended:
        counts.append("input ended")
    elif node.watermark_ms is not None:
        counts.append(f"watermark {words.moment(node.watermark_ms * 1000)}")
    state = f"state of {counted(node.state_rows, 'row')}, {words.size(node.state_bytes)}: {node.keeps}"
    return [head, f"      {', '.join(counts)}", *[f"      {state}"] * bool(node.keeps)]


def _paragraph(finding: Finding) -> str:
    place = "" if finding.node is None else f"[{finding.node}] "
    lines = [*f"{place}{finding.problem}".split("\n"), f"What to do: {finding.advice}"]
    wrapper = textwrap.TextWrapper(
        _LINE_CHARACTERS, subsequent_indent="      ", break_long_words=False, break_on_hyphens=False
    )
    return "\n    ".join(map(wrapper.fill, lines))
