"""Times a detector's steps as they run within a whole frame, and measures what the device can do at best."""

import statistics
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from minidet.detection.detector import Detector
from minidet.engine import graph as ops
from minidet.engine.backends import Program, Step, Target
from minidet.engine.builder import Builder
from minidet.engine.graph import Graph, Node
from minidet.kernels.records import Array
from minidet.kernels.records.layers import Window
from minidet.loading.random_weights import sample_input

Row = dict[str, Any]
MOST_OF_CEILING = 8  # Winograd does up to 5 times fewer multiply-adds than are counted
FEWEST_READINGS = 3


def _timings(program: Program, x: Array, runs: int) -> Iterator[list[float]]:
    for _ in range(runs):
        program.load_input(x)
        yield program.time_steps()


def ceilings(target: Target) -> Row:
    """GFLOP/s of a large matrix product, and GB/s of a sum of maps that no cache holds."""

    def best_rate(g: Builder, y: Node, work: int) -> float:
        program = target.prepare(g.finish([y]))
        seconds = sorted(map(sum, _timings(program, np.ones((1, *g.input.shape), np.float32), 9)))
        return work / seconds[2] / 1e9  # near the best, which alone might be a misreading

    g = Builder((512, 48, 96))
    y = g.convolve(g.input, "product", np.full((256, 512, 1, 1), 1e-3, np.float32), None, Window())
    gflops = best_rate(g, y, 2 * 512 * prod(y.shape))
    g = Builder((64, 512, 512))
    return {"gflops": gflops, "gbytes": best_rate(g, g.add(g.input, factors=[2]), 8 * prod(g.input.shape))}


def _believable(step: Row, ceiling: Row) -> Row:
    """A thread that is held up reads the clock late, and the next step then seems to take no time at all.

    So a step's time is the median of the readings that the device could have reached. With none, it has no rates.
    """
    readings = step.pop("readings")
    possible = [ms for ms in readings if ms > 0 and 2 * step["macs"] / ms / 1e6 <= MOST_OF_CEILING * ceiling["gflops"]]
    return {**step, "ms": statistics.median(possible or readings)}


def _rates(row: Row, ceiling: Row, total: float) -> Row:
    seconds = max(row["ms"], 1e-6) / 1000
    gflops, gbytes = 2 * row["macs"] / seconds / 1e9, row["bytes"] / seconds / 1e9
    reached = max(gflops / ceiling["gflops"], gbytes / ceiling["gbytes"])
    rates: Row = {"gflops": gflops, "gbytes": gbytes, "of_ceiling": reached}
    if gflops > MOST_OF_CEILING * ceiling["gflops"] or gbytes > 10 * MOST_OF_CEILING * ceiling["gbytes"]:
        rates = dict.fromkeys(rates)
    return {**row, "share": row["ms"] / total, **rates}


def _macs(graph: Graph) -> dict[str, int]:
    """The network's own: a share of a convolution that runs before an upsampling counts at the upsampled size."""
    macs = {name: graph.macs(node) for name, node in graph.nodes.items()}
    for node in graph.nodes.values():
        if isinstance(node.op, ops.Conv) and node.op.filters.continues:
            coarse = graph.nodes[graph.nodes[node.inputs[1]].inputs[0]]
            macs[coarse.name] *= prod(node.size) // prod(coarse.size)
    return macs


def _step_row(graph: Graph, macs: Mapping[str, int], step: Step, seconds: Sequence[float]) -> Row:
    """Parameters are counted as they run, with BatchNorm folded. Bytes are those that enter and leave the step."""
    inside, last = {node.name for node in step.nodes}, step.nodes[-1]
    convolutions = [node.op.filters for node in step.nodes if isinstance(node.op, ops.Conv)]
    parameters = sum(one.weight.size + (0 if one.continues else len(one.weight)) for one in convolutions)
    entering = sum(prod(graph.nodes[name].shape) for node in step.nodes for name in set(node.inputs) - inside)
    general = isinstance(last.op, ops.General)
    return {
        "name": " > ".join(node.name for node in step.nodes),
        "algorithm": last.kind if general else step.algorithm,
        "general": general,
        "shape": last.shape,
        "params": parameters,
        "macs": sum(macs[name] for name in inside),
        "bytes": 4 * (entering + prod(last.shape) + parameters),
        "readings": [1000 * reading for reading in seconds],
    }


def _module(name: str) -> str:
    first, second, *_ = [*name.partition(" ")[0].partition("/")[0].split("."), ""]
    return f"{first}.{second}" if first in ("model", "module_list", "backbone") and second else first


def _summed(name: str, rows: Iterable[Row]) -> Row:
    rows = list(rows)
    return {
        "name": name,
        "shape": rows[-1]["shape"],
        **{key: sum(row[key] for row in rows) for key in ("params", "macs", "bytes", "ms")},
    }


def peak_memory_mb() -> float | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def profile(detector: Detector, picture: Any, runs: int) -> Row:
    """Without rates: measuring the ceilings first would count in the peak memory."""
    decodes, started = detector.model.class_count() is not None, time.perf_counter()
    program = detector.prepared(detecting=decodes).program
    prepared = time.perf_counter() - started
    speeds: list[Row] = [detector(picture)[0].speed if decodes else {} for _ in range(runs + 1)][1:]
    _, *timings = _timings(program, sample_input(detector.model, detector.imgsz), max(runs, FEWEST_READINGS) + 1)
    row = partial(_step_row, program.graph, _macs(program.graph))
    steps = [row(*pair) for pair in zip(program.steps, zip(*timings, strict=True), strict=True)]
    stages = {stage: statistics.median(speed[stage] for speed in speeds) for stage in speeds[0]}
    return {"prepare_seconds": prepared, "stages_ms": stages, "peak_memory_mb": peak_memory_mb(), "steps": steps}


def with_rates(report: Row, ceiling: Row) -> Row:
    steps = [_believable(dict(step), ceiling) for step in report["steps"]]
    total = _summed("network", steps)
    names = dict.fromkeys(_module(step["name"]) for step in steps)
    modules = [_summed(name, (step for step in steps if _module(step["name"]) == name)) for name in names]
    rated = {
        key: [_rates(row, ceiling, total["ms"]) for row in rows]
        for key, rows in (("steps", steps), ("modules", modules))
    }
    return {**report, **rated, "total": _rates(total, ceiling, total["ms"]), "ceiling": ceiling}


def chrome_trace(reports: Iterable[Row]) -> Row:
    events = []
    for lane, report in enumerate(reports):
        events.append({"name": "thread_name", "ph": "M", "pid": 0, "tid": lane, "args": {"name": report["variant"]}})
        start = 0.0
        for step in report["steps"]:
            span = {"ph": "X", "pid": 0, "tid": lane, "ts": start, "dur": 1000 * step["ms"]}
            events.append({"name": step["name"], **span, "args": step})
            start += 1000 * step["ms"]
    return {"traceEvents": events, "displayTimeUnit": "ms"}
