"""Records a failure for which the run's reporter is not there: it has yet to start, or its process is gone."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swift_rl.reporting.files import rewind, write_args
from swift_rl.reporting.report.command import rebuild_report


def begin_record(run_dir: Path, flags: Mapping[str, Any], first_step: int) -> None:
    """From here on the folder tells of this launch."""
    write_args(run_dir / "args.json", flags)
    for name in ("logging.jsonl", "report/groups.jsonl"):
        rewind(run_dir / name, first_step)


def append_failure(run_dir: Path, cause: str, from_outside: bool) -> None:
    """A cause `from_outside` the training thread explains whatever that thread has raised meanwhile."""
    with (run_dir / "logging.jsonl").open("a+b") as file:
        is_torn = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        file.write(
            b"\n" * is_torn
            + json.dumps({"failed": True, "error": cause, "from_outside": from_outside}).encode()
            + b"\n"
        )


def record_failure(run_dir: Path, cause: str, from_outside: bool) -> None:
    append_failure(run_dir, cause, from_outside)
    rebuild_report(run_dir)


def command_for(run_dir: Path) -> list[str]:
    """For a sentry or a launcher. It takes the cause as a further argument."""
    return [sys.executable, "-P", "-c", f"from {__name__} import main; main()", str(run_dir)]


def main() -> None:
    try:
        record_failure(Path(sys.argv[1]), sys.argv[2], from_outside=True)
    except OSError as error:
        sys.exit(f"warning: could not record how the run ended: {error}")
