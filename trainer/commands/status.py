"""`dreamfleet status OUTPUT_DIR`: how a run stands, from its output alone."""

import json

from ..base.storage import open_store
from ..config import Parser
from ..state.status import read_status


def main(argv: list[str]) -> int:
    parser = Parser(prog="dreamfleet status", description="Show a run's state, step and checkpoints.")
    parser.add_argument("output_dir", metavar="OUTPUT_DIR", help="The run's folder or s3:// URL.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object, for scripts.")
    arguments = parser.parse_args(argv)
    status = read_status(open_store(arguments.output_dir))
    if arguments.json:
        print(json.dumps(status._asdict(), indent=2))
        return 0
    lines = {
        "State": status.state + (f" on {status.host}" if status.host else ""),
        "Cause": status.cause,
        "Step": f"{status.step} of {status.max_train_steps}" if status.max_train_steps else str(status.step),
        "Checkpoints": ", ".join(map(str, status.checkpoints)) or "none",
        "Damaged": "; ".join(status.damaged),
    }
    print("\n".join(f"{label + ':':<13}{text}" for label, text in lines.items() if text))
    return 0
