#!/usr/bin/env python3
"""Draws a window of an Anabranch trace as an SVG picture: a lane per stream, an arrow per wait.

For example: scripts/plot-trace.py run.json -o run.svg --start 1250.5 --length 0.8
"""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections import Counter
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

Track = tuple[int, int]

WIDTH, MARGIN = 1100, 16
LANE, BAR = 56, 28
LETTER = 6.4
INK, FAINT, RULE = "#1f2328", "#656d76", "#e4e7eb"
COLOURS = ["#8ec1f2", "#f5b971", "#93d3a2", "#c9adf0", "#f2a0a0", "#86d4d0", "#e3d273", "#f0a8d4"]
OTHER = "#c8ced6"


@dataclass(frozen=True)
class Slice:
    """An operation. Times are in milliseconds from the trace's first one."""

    track: Track
    name: str
    start: float
    end: float


@dataclass(frozen=True)
class Arrow:
    """A wait, from the end of one operation to the start of another, named for its array."""

    name: str
    source: tuple[Track, float]
    target: tuple[Track, float]


@dataclass(frozen=True)
class Trace:
    slices: list[Slice]
    arrows: list[Arrow]
    streams: dict[Track, str]
    devices: dict[int, str]


def parse(events: list[dict[str, Any]], wanted: list[str] | None) -> Trace:
    operations = [event for event in events if event.get("cat") == "operation"]
    if not operations:
        raise ValueError("it holds no operations")
    zero = min(event["ts"] for event in operations)

    def place(event: dict[str, Any]) -> tuple[Track, float]:
        return (event["pid"], event["tid"]), (event["ts"] - zero) / 1e3

    def metadata(kind: str) -> list[dict[str, Any]]:
        return [event for event in events if event["ph"] == "M" and event["name"] == kind]

    streams = {(e["pid"], e["tid"]): e["args"]["name"] for e in metadata("thread_name")}
    if unknown := set(wanted or []) - set(streams.values()):
        raise ValueError(
            f"no stream is named {min(unknown)!r}; it has {sorted({*streams.values()})}"
        )
    slices = []
    for event in operations:
        track, start = place(event)
        if not wanted or streams[track] in wanted:
            slices.append(Slice(track, event["name"], start, start + event["dur"] / 1e3))
    sources = {event["id"]: place(event) for event in events if event["ph"] == "s"}
    return Trace(
        slices,
        [Arrow(e["name"], sources[e["id"]], place(e)) for e in events if e["ph"] == "f"],
        streams,
        {e["pid"]: e["args"]["name"] for e in metadata("process_name")},
    )


def busiest_window(slices: list[Slice], length: float) -> float:
    """The start of the window in which most streams overlap, then the one with most overlap."""
    edges = sorted(edge for one in slices for edge in [(one.start, 1), (one.end, -1)])
    peaks: dict[int, int] = {}
    overlap: dict[int, float] = {}
    running = 0
    # Windows start half a length apart, and each covers two of these cells.
    for (time, change), (following, _) in zip(edges, edges[1:], strict=False):
        running += change
        cell = int(2 * time / length)
        for window in {max(cell - 1, 0), cell}:
            peaks[window] = max(peaks.get(window, 0), running)
            extra = max(running - 1, 0) * min(following - time, length / 2)
            overlap[window] = overlap.get(window, 0) + extra
    return max(peaks, key=lambda window: (peaks[window], overlap[window])) * length / 2


def text(x: float, y: float, words: str, style: str = "") -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in words)
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(printable)}</text>'


class Picture:
    def __init__(self, trace: Trace, start: float, length: float) -> None:
        self.trace, self.start, self.length = trace, start, length
        self.slices = [s for s in trace.slices if s.end > start and s.start < start + length]
        if not self.slices:
            last = max(one.end for one in trace.slices)
            raise ValueError(f"the window is empty; operations lie between 0 and {last:.3f} ms")
        order = {"upload": 0, "compute": 1, "download": 3}
        tracks = sorted(
            {one.track for one in self.slices},
            key=lambda track: (track[0], order.get(trace.streams[track], 2), track[1]),
        )
        self.middles = {track: 40 + LANE * (row + 0.5) for row, track in enumerate(tracks)}
        self.bottom = 40 + LANE * len(tracks)
        self.devices = sorted({pid for pid, _ in tracks})
        self.left = 2 * MARGIN + 7.5 * max(len(self.label(track)) for track in tracks)
        times = Counter[str]()
        for one in self.slices:
            times[one.name] += round(1e3 * (self.x(one.end) - self.x(one.start)))
        self.colours = dict(zip((name for name, _ in times.most_common()), COLOURS, strict=False))
        self.has_others = len(times) > len(COLOURS)

    def label(self, track: Track) -> str:
        device = self.trace.devices[track[0]].split()[0] + " " if len(self.devices) > 1 else ""
        return (device + self.trace.streams[track])[:32]

    def x(self, time: float) -> float:
        share = min(max((time - self.start) / self.length, 0), 1)
        return self.left + share * (WIDTH - MARGIN - self.left)

    def axis(self) -> list[str]:
        power = 10 ** math.floor(math.log10(self.length / 10))
        step = next(power * n for n in (1, 2, 5, 10) if self.length / (power * n) <= 10)
        scale, unit = (1e3, "µs") if step < 1 else (1, "ms")
        parts = []
        for tick in range(math.ceil(self.length / step - 0.4)):
            x = self.x(self.start + tick * step)
            parts.append(f'<path d="M{x:.1f} 40V{self.bottom}" stroke="{RULE}"/>')
            style = f'fill="{FAINT}" text-anchor="middle"'
            parts.append(text(x, self.bottom + 14, f"{tick * step * scale:g} {unit}", style))
        return parts

    def lanes(self) -> list[str]:
        style = 'font-size="13" font-weight="600"'
        parts = [text(MARGIN, y + 4, self.label(track), style) for track, y in self.middles.items()]
        for one in self.slices:
            x, y = self.x(one.start), self.middles[one.track]
            width = max(self.x(one.end) - x - 0.6, 1.5)
            box = f'x="{x:.1f}" y="{y - BAR / 2}" width="{width:.1f}" height="{BAR}" rx="2"'
            parts.append(f'<rect {box} fill="{self.colours.get(one.name, OTHER)}"/>')
            if width >= LETTER * len(one.name) + 6:
                parts.append(text(x + width / 2, y + 4, one.name, 'text-anchor="middle"'))
        return parts

    def arrows(self) -> list[str]:
        parts = []
        free: dict[Track, float] = {}
        for arrow in sorted(self.trace.arrows, key=lambda arrow: arrow.target[1]):
            ends = [arrow.source, arrow.target]
            if all(k in self.middles and 0 <= t - self.start <= self.length for k, t in ends):
                (x1, y1), (x2, y2) = ((self.x(time), self.middles[track]) for track, time in ends)
                edge = math.copysign(BAR / 2, y2 - y1)
                y1, y2, bend = y1 + edge, y2 - edge, 1.4 * edge
                points = [(x1, y1 + bend), (x2, y2 - bend), (x2, y2)]
                curve = f"M{x1:.1f} {y1}C" + " ".join(f"{x:.1f} {y:.1f}" for x, y in points)
                style = f'fill="none" stroke="{INK}" marker-end="url(#tip)"'
                parts.append(f'<path d="{curve}" {style}/>')
                track, end = arrow.target[0], x2 + 6 + LETTER * len(arrow.name)
                named = not arrow.name.startswith(("array from `", "a fork, join"))
                if named and free.get(track, 0) < x2 and end < WIDTH:
                    parts.append(text(x2 + 6, y2 - edge / 2 + 4, arrow.name, f'fill="{FAINT}"'))
                    free[track] = end
        return parts

    def legend(self) -> tuple[list[str], float]:
        parts, x, y = [], self.left, self.bottom + 40.0
        for name, colour in [*self.colours.items(), *[("others", OTHER)] * self.has_others]:
            width = LETTER * len(name) + 30
            if x + width > WIDTH:
                x, y = self.left, y + 18
            parts.append(f'<path d="M{x:.1f} {y}h10v-10h-10z" fill="{colour}"/>')
            parts.append(text(x + 14, y - 1, name))
            x += width
        return parts, y + MARGIN

    def svg(self, title: str | None) -> str:
        legend, height = self.legend()
        title = title or ", ".join(self.trace.devices[pid] for pid in self.devices)
        size = f'width="{WIDTH}" height="{height}"'
        font = 'font-family="Helvetica, Arial, DejaVu Sans, sans-serif" font-size="11"'
        note = "Arrows are waits between streams"
        return "\n".join([
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {height}"',
            f'  {font} fill="{INK}">',
            '<marker id="tip" markerWidth="6" markerHeight="6" refX="6" refY="3" orient="auto">',
            '<path d="M0 0L6 3L0 6z"/></marker>',
            f'<rect {size} rx="6" fill="#fff"/>',
            text(MARGIN, 24, title, 'font-size="14" font-weight="600"'),
            text(WIDTH - MARGIN, 24, note, f'fill="{FAINT}" text-anchor="end"'),
            *self.axis(), *self.lanes(), *self.arrows(), *legend,
            "</svg>\n",
        ])  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("trace", type=Path, help="a file from --trace or ANABRANCH_TRACE")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the SVG file to write")
    parser.add_argument("--length", type=float, help="the window's length in ms [default: all]")
    parser.add_argument(
        "--start",
        type=float,
        help="ms from the first operation [default: where most streams overlap]",
    )
    parser.add_argument(
        "--streams",
        type=lambda names: [name.strip() for name in names.split(",")],
        help="the streams to draw, separated by commas [default: all]",
    )
    parser.add_argument("--title", help="[default: the device's name]")
    args = parser.parse_args()
    if args.length is not None and not 1e-6 <= args.length < math.inf:
        parser.error("--length must be above 0")
    try:
        trace = parse(json.loads(args.trace.read_bytes())["traceEvents"], args.streams)
        if not trace.slices:
            raise ValueError("those streams ran no operations")
        start = args.start
        if start is None:
            start = busiest_window(trace.slices, args.length) if args.length else 0.0
        length = args.length or max(one.end for one in trace.slices) - start
        args.output.write_text(Picture(trace, start, length).svg(args.title), encoding="utf-8")
    except OSError as error:
        sys.exit(f"error: {error}")
    except (KeyError, TypeError) as error:
        sys.exit(f"error: {args.trace}: not an Anabranch trace ({error!r})")
    except ValueError as error:
        sys.exit(f"error: {args.trace}: {error}")
    print(f"{args.output}: --start {start:.4f} --length {length:g}")


if __name__ == "__main__":
    main()
