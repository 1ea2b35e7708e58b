#!/usr/bin/env python3
"""Runs each test of a crate in a process of its own, and counts those that pass.

    cargo test --no-run --message-format json | run-each-test.py [--skip NAME]...

Tests that are marked as ignored run too. It fails if any test does that is not skipped.
"""

import json
import subprocess
import sys


def names(program: str, *options: str) -> list[str]:
    lines = subprocess.check_output([program, "--list", *options], text=True).splitlines()
    return [line.removesuffix(": test") for line in lines if line.endswith(": test")]


def main() -> None:
    built = [json.loads(line) for line in sys.stdin if line.startswith("{")]
    programs = [one["executable"] for one in built if one.get("executable")]
    passed = chosen = total = 0
    for program in programs:
        total += len(names(program))
        for name in names(program, *sys.argv[1:]):
            command = [program, "--exact", name, "--include-ignored"]
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
            if done.returncode != 0:
                print(f"{name} failed:{done.stdout}", flush=True)
            passed, chosen = passed + (done.returncode == 0), chosen + 1
    print(f"{passed} of {total} tests passed, and {total - chosen} were left out")
    sys.exit(not 0 < passed == chosen)


if __name__ == "__main__":
    main()
