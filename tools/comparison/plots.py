"""The sweep as SVG plots: one panel for each series, with medians and the range of the rounds."""

from pathlib import Path
from statistics import median

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .cases import SERIES, Setup, size_name
from .placement import Placement
from .rounds import Results
from .runners import LIMITS, UCR

TITLES = {"single": "one buffer", "multiple": "a buffer per message", "touch": "written and read"}


def draw(
    results: Results,
    placement: Placement,
    sweep: tuple[list[str], list[int]],
    names: list[str],
    directory: Path,
) -> None:
    series, sizes = sweep
    for test, file, unit in (
        ("latency", "latency.svg", "Latency (µs), lower is better"),
        ("bw", "bandwidth.svg", "Bandwidth (GB/s), higher is better"),
    ):
        setups = [SERIES[key] for key in series if SERIES[key].test == test]
        if not setups:
            continue
        figure = Figure(figsize=(max(8, 4.2 * len(setups)), 4.2), layout="constrained")
        panels = figure.subplots(1, len(setups), sharey=True, squeeze=False)[0]
        for panel, setup in zip(panels, setups, strict=True):
            draw_panel(panel, results, setup, sizes, names)
        panels[0].set_ylabel(unit)
        figure.suptitle(f"Cores placed {placement}", fontsize=10)
        legend = panels[0].get_legend_handles_labels()
        figure.legend(*legend, loc="outside lower center", ncols=len(names), frameon=False)
        # The same results give the same file, and its text stays text.
        with mpl.rc_context({"svg.hashsalt": "ucr", "svg.fonttype": "none"}):
            figure.savefig(directory / file, metadata={"Date": None})


def draw_panel(
    panel: Axes, results: Results, setup: Setup, sizes: list[int], names: list[str]
) -> None:
    for index, name in enumerate(names):
        rounds = {size: results[setup, size].get(name, {}).values() for size in sizes}
        points = {
            size: [size / time / 1e9 if setup.test == "bw" else time * 1e6 for time in times]
            for size, times in rounds.items()
            if times
        }
        if not points:
            continue
        low, middle, high = ([pick(ys) for ys in points.values()] for pick in (min, median, max))
        color = {UCR: "black", LIMITS: "grey"}.get(name, f"C{index}")
        style, width = {UCR: ("-", 2.4), LIMITS: (".", 0)}.get(name, ("-", 1.2))
        panel.plot(list(points), middle, style, label=name, color=color, linewidth=width)
        if name != LIMITS:
            panel.fill_between(list(points), low, high, color=color, alpha=0.12, linewidth=0)
    panel.set_xscale("log", base=2)
    panel.set_yscale("log")
    ticks = sizes[:: 1 + len(sizes) // 7]
    panel.set_xticks(ticks, [size_name(size) for size in ticks], fontsize=8)
    panel.set_title(TITLES[setup.mode], fontsize=10)
    panel.grid(alpha=0.3)
