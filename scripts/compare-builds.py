#!/usr/bin/env python3
"""Times two builds of Anabranch on the rows of `anabranch bench`, taking turns on each row.

For example: scripts/compare-builds.py old new out.json --rounds 5 launch ping_pong

Each folder holds an `anabranch` command, as the archive from scripts/pack-gpu does once it is
unpacked. ANABRANCH_DEVICE chooses the device.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

BUILDS = ("old", "new")


class BenchError(Exception):
    """A build's command failed, or printed something other than what was asked for."""


def bench(folder: Path, *arguments: str) -> str:
    command = [str(folder.absolute() / "anabranch"), "bench", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        raise BenchError(f"{folder}: {done.stderr.strip() or f'exit status {done.returncode}'}")
    return done.stdout


def rows_of(folder: Path) -> list[str]:
    listed = re.search(r"\[ROW\]\.\.\.\s.*?\[possible\s+values:([^]]*)]", bench(folder, "-h"), re.S)
    if not listed:
        raise BenchError(f"{folder}: `anabranch bench -h` lists no rows")
    return re.findall(r"\w+", listed[1])


def sample(folder: Path, row: str) -> tuple[str, float]:
    """Runs one row, and gives the device that it ran on and its time in microseconds."""
    try:
        report = json.loads(bench(folder, "--json", row))
        return f"{report['device']} ({report['name']})", float(report["rows"][row]["ours"])
    except (KeyError, TypeError, ValueError) as error:
        raise BenchError(f"{folder}: the output is not a report of {row} ({error!r})") from error


def compare(folders: dict[str, Path], row: str, rounds: int) -> dict[str, Any]:
    samples: dict[str, list[float]] = {build: [] for build in BUILDS}
    devices = set()
    for turn in range(rounds):
        # The builds take turns to go first, so that a machine's drift favours neither.
        for build in reversed(BUILDS) if turn % 2 else BUILDS:
            device, time = sample(folders[build], row)
            devices.add(device)
            samples[build].append(time)
    if len(devices) > 1:
        raise BenchError(f"the runs used different devices: {', '.join(sorted(devices))}")
    old, new = (statistics.median(samples[build]) for build in BUILDS)
    return {"device": devices.pop(), "old": old, "new": new, "ratio": new / old, "samples": samples}


def run(folders: dict[str, Path], output: Path, chosen: list[str], rounds: int) -> list[str]:
    """Prints and saves each row as it ends, and returns the rows that failed."""
    old_rows, new_rows = (rows_of(folders[build]) for build in BUILDS)
    shared = [row for row in new_rows if row in old_rows]
    if unknown := [row for row in chosen if row not in shared]:
        raise BenchError(f"no row {unknown[0]}; those of both builds are {', '.join(shared)}")
    report: dict[str, Any] = {build: str(folder) for build, folder in folders.items()}
    report |= {"rounds": rounds, "rows": {}, "failed": {}}

    def save() -> None:
        output.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")

    save()
    print(f"{'row':16}{'old µs':>14}{'new µs':>14}{'new/old':>10}", flush=True)
    for row in chosen or shared:
        try:
            times = report["rows"][row] = compare(folders, row, rounds)
        except BenchError as error:
            report["failed"][row] = str(error)
            print(f"{row:16}failed: {error}", file=sys.stderr, flush=True)
        else:
            cells = f"{times['old']:14.3f}{times['new']:14.3f}{times['ratio']:10.3f}"
            print(f"{row:16}{cells}", flush=True)
        save()
    return list(report["failed"])


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("old", type=Path, metavar="OLD_DIR", help="the old build's folder")
    parser.add_argument("new", type=Path, metavar="NEW_DIR", help="the new build's folder")
    parser.add_argument("output", type=Path, metavar="OUT.json", help="the report to write")
    parser.add_argument("rows", nargs="*", default=[], metavar="ROW", help="[default: all]")
    parser.add_argument(
        "--rounds",
        type=int,
        default=3,
        metavar="N",
        help="runs of a row by each build [default: 3]",
    )
    args = parser.parse_intermixed_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        failed = run({"old": args.old, "new": args.new}, args.output, args.rows, args.rounds)
    except (BenchError, OSError) as error:
        sys.exit(f"error: {error}")
    if failed:
        sys.exit(f"error: these rows failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
