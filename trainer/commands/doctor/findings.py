"""What a check found, and how to mend it."""

import json
from pathlib import Path
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    """A problem stops training. A warning makes it slower or riskier."""
    topic: str
    text: str
    fix: str = ""


def leave(findings: list[Finding], folder: Path, rank: int) -> None:
    """A worker's findings, for its launcher to `collect`."""
    (folder / f"findings-{rank}.json").write_text(json.dumps(findings))


def collect(folder: Path, rank: int) -> list[Finding]:
    file = folder / f"findings-{rank}.json"
    findings = [Finding(*fields) for fields in json.loads(file.read_text())] if file.exists() else []
    file.unlink(missing_ok=True)
    return findings


def show(findings: list[Finding], host: str) -> None:
    """In one write, so that the nodes' reports do not interleave."""
    lines = []
    for level, topic, text, fix in findings:
        lines.append(f"{host}  {level:<8} {topic:<14} {text}\n")
        if fix:
            lines.append(f"{host}  {'':<8} {'fix':>14} {fix}\n")
    print("".join(lines), end="", flush=True)
