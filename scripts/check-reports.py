#!/usr/bin/env python3
"""Checks the emulator's reports. Run it under `anabranch emulate`.

    check-reports.py [PROGRAMS [SEED]]

Each planted mistake must get its one report, and none once it is mended. In random programs of
streams, events and graphs, the reports must be the very pairs that a brute-force search finds.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).resolve().parent.parent / "crates/emulator/tests/programs/mistakes"
Report = dict[str, Any]


def build(name: str, folder: str, *options: str) -> str:
    program = f"{folder}/{name}{''.join(options)}"
    source = SOURCES / f"{name}.cu"
    subprocess.run(["nvcc", "-std=c++17", *options, source, "-o", program], check=True)
    return program


def run(command: list[str], text: str = "", **variables: str) -> list[Report]:
    """The reports of a program that must succeed. An `emulate` around this does not see them."""
    with tempfile.NamedTemporaryFile("r") as file:
        variables = {**os.environ, "ANABRANCH_EMULATE_REPORTS": file.name, **variables}
        done = subprocess.run(command, input=text, env=variables, text=True, capture_output=True)
        reports = [json.loads(line) for line in file]
    assert done.returncode == 0, f"{command} failed:\n{text}{done.stdout}{done.stderr}"
    assert all(report["text"] in done.stderr for report in reports), done.stderr
    return reports


def lines_in(value: Any, file: str) -> set[int]:
    return {int(line) for line in re.findall(rf"{file}:(\d+)", json.dumps(value))}


def check_planted(program: str, source: str = "planted.cu") -> None:
    text = (SOURCES / source).read_text()
    cases = list(re.finditer(r"(?ms)^// reports (\S+): (.*?)$.*?^CASE\((\w+)\).*?^}", text))
    assert len(cases) == text.count("\nCASE(")
    for case in cases:
        kind, words, name = case.groups()
        lines = list(enumerate(case[0].split("\n"), text.count("\n", 0, case.start()) + 1))
        reports = run([program, name], ANABRANCH_EMULATE_GPUS="2")
        shown = f"{name}:\n" + "".join(report["text"] for report in reports)
        assert [report["kind"] for report in reports] == [kind], shown
        assert words in shown, shown
        for tag, part in ("named", "accesses"), ("allocated", "memory"):
            wanted = {number for number, line in lines if line.endswith(f"// {tag}")}
            assert wanted <= lines_in(reports[0][part], source), f"{wanted} in {shown}"
        assert not run([program, name], ANABRANCH_EMULATE_GPUS="2", FIXED="1"), name
    print(f"{len(cases)} planted mistakes were reported")


def check_settings(program: str, folder: str) -> None:
    def count(**variables: str) -> int:
        return len(run([program, "a_missing_event", "a_result_read_early"], **variables))

    assert count() == 2
    assert count(ANABRANCH_EMULATE_CHECKS="no-order") == 1
    assert count(ANABRANCH_EMULATE_CHECKS="none") == 0
    rules = Path(folder, "rules")
    for rule, left in ("unordered:produce", 1), ("race:produce", 2), ("*:planted.cu", 0):
        rules.write_text(rule)
        assert count(ANABRANCH_EMULATE_SUPPRESS=str(rules)) == left, rule


@dataclass
class Model:
    """A program, and for each of its points the set of all operations that come before it."""

    dice: random.Random
    script: str = ""
    # For each operation: the words that it reads, those that it writes, and what is before it.
    operations: list[tuple[set[int], set[int], set[int]]] = field(default_factory=list)
    streams: dict[int, set[int]] = field(default_factory=lambda: {s: set() for s in range(7)})
    events: dict[int, set[int]] = field(default_factory=lambda: {e: set() for e in range(2)})
    host: set[int] = field(default_factory=set)
    # All the work of the legacy and blocking streams, even of those that have been destroyed.
    blocking: set[int] = field(default_factory=set)

    def say(self, verb: str, stream: int = 0, *numbers: int) -> None:
        self.script += " ".join(map(str, [verb, stream, *(numbers or [0])])) + "\n"

    def before(self, stream: int) -> set[int]:
        implicit = self.blocking if stream == 0 else self.streams[0] if stream < 4 else set()
        return self.streams[stream] | implicit | self.host

    def advance(self, stream: int, more: set[int]) -> None:
        self.streams[stream] = self.before(stream) | more
        if stream < 4:
            self.blocking |= self.streams[stream]

    def operate(self, stream: int, before: set[int]) -> set[int]:
        kind, count, step = self.dice.randrange(3), self.dice.randint(1, 8), self.dice.randint(1, 3)
        while True:
            to, source = self.dice.randrange(100), self.dice.randrange(100)
            written, read = (set(range(at, at + count * step, step)) for at in (to, source))
            if abs(to - source) >= count * step:
                break
        self.say("o", stream, 0, kind, to, source, count, step)
        self.operations.append((read if kind < 2 else set(), written, set(before)))
        return {len(self.operations) - 1}

    def graph(self) -> None:
        """Captures on streams 4 to 6 with events 2 and 3, and launches on any stream."""
        target, first = self.dice.randrange(7), len(self.operations)
        tails = {4: self.before(target)}
        self.say("b", 4)
        for _ in range(min(10, 24 - first)):
            one, other = self.dice.choice(list(tails)), self.dice.randint(4, 6)
            if self.dice.random() < 0.6:
                tails[one] = tails[one] | self.operate(one, tails[one])
            else:
                self.say("r", one, 2)
                self.say("w", other, 2)
                tails[other] = tails.get(other, set()) | tails[one]
        for stream in tails:
            self.say("r", stream, 3)
            self.say("w", 4, 3)
        self.say("c", 4)
        self.say("l", target)
        self.advance(target, set(range(first, len(self.operations))))

    def step(self) -> None:
        verb = self.dice.choices("orwseqdng", [30, 20, 20, 2, 1, 1, 0.5, 3, 1.5])[0]
        stream, event = self.dice.randrange(2 if verb == "n" else 0, 7), self.dice.randrange(2)
        if verb == "o":
            return self.advance(stream, self.operate(stream, self.before(stream)))
        if verb == "g":
            return self.graph()
        if verb == "w" and not self.events[event]:
            return
        self.say(verb, stream, event)
        if verb in "rw":
            self.advance(stream, self.events[event] if verb == "w" else set())
        if verb == "r":
            self.events[event] = self.streams[stream]
        elif verb in "seq":
            self.host |= self.before(stream) if verb == "s" else self.events[event]
        elif verb == "d":
            self.host = set(range(len(self.operations)))
        elif verb == "n":
            self.streams[stream] = set()

    def races(self) -> set[tuple[int, ...]]:
        return {
            (first, second)
            for second, (read, written, before) in enumerate(self.operations)
            for first, (old_read, old_written, _) in enumerate(self.operations[:second])
            if first not in before and (written & (old_read | old_written) or read & old_written)
        }


def check_random(program: str, count: int, seed: int) -> None:
    first_line = (SOURCES / "random.cu").read_text().split("\n").index("OPERATION(operation_0)") + 1
    races = clean = 0
    for own_seed in range(seed, seed + count):
        model = Model(random.Random(own_seed))
        length = model.dice.randint(4, 24)
        while len(model.operations) < length:
            model.step()
        found = set()
        for report in run([program], model.script):
            assert report["kind"] == "unordered", report["text"]
            lines = lines_in([access["place"] for access in report["accesses"]], "random.cu")
            found.add(tuple(sorted(line - first_line for line in lines)))
        wanted = model.races()
        assert found == wanted, f"seed {own_seed}: extra {found - wanted}, lost {wanted - found}"
        races, clean = races + len(wanted), clean + (not wanted)
    print(f"{count} random programs had their {races} races reported, and {clean} had none")


def main() -> None:
    count, seed = (*map(int, sys.argv[1:]), *(300, 0)[len(sys.argv) - 1 :])
    with tempfile.TemporaryDirectory() as folder:
        for level in "-O0", "-O2":
            planted = build("planted", folder, level)
            check_planted(planted)
        check_settings(planted, folder)
        check_planted(
            build("libraries", folder, "-lcublas", "-lcublasLt", "-lcurand"), "libraries.cu"
        )
        check_planted(build("driver", folder, "-lcuda"), "driver.cu")
        check_random(build("random", folder), count, seed)


if __name__ == "__main__":
    main()
