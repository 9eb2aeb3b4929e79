"""Draws the ratios of the summary table."""

import statistics

import matplotlib
from matplotlib.figure import Figure

FASTER_COLOR, SLOWER_COLOR = "#1f6fb2", "#d1495b"


def draw_chart(results, path):
    """Write an SVG to `path`, with a bar from 1x for the first comparison of each result."""
    labels, ratios = [], []
    for result in results:
        for comparison in result.get_comparisons()[:1]:
            labels.append(f"{result.case.summary_label} ({comparison.peer})")
            ratios.append(statistics.median(result.compute_ratios(comparison)))
    figure = Figure(figsize=(9, 1 + 0.25 * len(labels)), layout="constrained")
    axes = figure.subplots()
    colors = [FASTER_COLOR if round(ratio, 2) >= 1 else SLOWER_COLOR for ratio in ratios]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colors, height=0.6)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(*ratios, 1) / 1.6, max(*ratios, 1) * 1.6)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(left=False, labelsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["left", "top", "right"]].set_visible(False)
    figure.suptitle("Speed relative to the library in parentheses (above 1x is faster)", size=10)
    # Text as text, and fixed element ids, keep the file small and its diffs readable.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "benchmarks"}):
        figure.savefig(path, metadata={"Date": None})
