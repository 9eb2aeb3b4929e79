"""Formats results as Markdown tables."""

import statistics
from itertools import groupby

UNIT_SCALES = {
    "s": [(1, "s"), (1e-3, "ms"), (1e-6, "µs")],
    "B": [(1e6, "MB"), (1e3, "kB"), (1, "B")],
}
METRIC_SUFFIX_UNITS = {"_seconds": "s", "_bytes": "B", "_per_second": "/s", "_percent": "%"}


def format_quantity(value, unit):
    """Return `value` with its unit, rounded to three significant digits."""
    if unit not in UNIT_SCALES:
        return f"{float(f'{value:.3g}'):,.0f}{unit}"
    scales = UNIT_SCALES[unit]
    scale, symbol = next((pair for pair in scales if abs(value) >= pair[0]), scales[-1])
    return f"{float(f'{value / scale:.3g}'):g} {symbol}"


def format_metric(metric, value, case_unit):
    """Return one metric of a sample, in the unit that the suffix of its key names."""
    if metric == "value":
        return format_quantity(value, case_unit)
    for suffix, unit in METRIC_SUFFIX_UNITS.items():
        if metric.endswith(suffix):
            name = metric.removesuffix(suffix).replace("_", " ")
            return f"{name} {format_quantity(value, unit)}"
    return f"{metric.replace('_', ' ')} {value:,.0f}"


def format_median(result, subject):
    """Return the median value of `subject`, or its timeout if it did not recover from a fault."""
    text = format_quantity(result.compute_median(subject), result.case.unit)
    has_timed_out = statistics.median(each.get("timeouts", 0) for each in result.samples[subject])
    return f"over {text}" if has_timed_out else text


def format_subject_cell(result, subject):
    """Return the medians of all metrics of `subject`, with the range if the case has limits."""
    if subject not in result.samples:
        return ""
    unit, values = result.case.unit, result.get_values(subject)
    parts = [format_median(result, subject)]
    if result.case.limits and len(values) > 1:
        low, high = (format_quantity(value, unit) for value in (min(values), max(values)))
        parts[0] += f" ({low} to {high})"
    for metric in result.samples[subject][0]:
        if metric not in ("value", "timeouts"):
            parts.append(format_metric(metric, result.compute_median(subject, metric), unit))
    return "; ".join(parts)


def format_ratio(result, comparison):
    """Return the median ratio, in bold if it is below 1, and its interquartile range."""
    ratios = result.compute_ratios(comparison)
    median, quartile_index = statistics.median(ratios), len(ratios) // 4
    text = f"**{median:.2f}x**" if round(median, 2) < 1 else f"{median:.2f}x"
    if len(ratios) > 1:
        text += f" ({ratios[quartile_index]:.2f} to {ratios[-1 - quartile_index]:.2f})"
    return text


def format_ratio_cell(result):
    return "; ".join(
        f"{format_ratio(result, comparison)} {comparison.peer}"
        for comparison in result.get_comparisons()
    )


def format_target_cell(result):
    """Return each target and limit of the case, and whether this library met it."""
    verdicts = [
        (f"{each.target:.3g}x", statistics.median(result.compute_ratios(each)) >= each.target)
        for each in result.get_comparisons()
        if each.target
    ]
    if (target := result.case.target) is not None:
        median = result.compute_median(next(iter(result.case.subjects)))
        is_met = median >= target if result.case.unit == "/s" else median <= target
        verdicts.append((f"median {format_quantity(target, result.case.unit)}", is_met))
    subjects = [name for name in result.samples if name.startswith("Resilient")]
    for metric, limit in result.case.limits.items():
        worst = max(max(result.get_values(subject, metric)) for subject in subjects)
        verdicts.append((format_metric(metric, limit, result.case.unit), worst <= limit))
    return "; ".join(f"{text}: {'met' if is_met else '**missed**'}" for text, is_met in verdicts)


def format_markdown_table(header, rows):
    """Return an aligned Markdown table, without the columns that are empty in every row."""
    columns = []
    for title, *cells in zip(header, *rows, strict=True):
        if any(cells):
            width = max(map(len, [title, *cells]))
            columns.append([cell.ljust(width) for cell in (title, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def format_tables(results):
    """Return one full table for each run of consecutive results with the same `Case.table`."""
    tables = []
    for title, group in groupby(results, lambda result: result.case.table):
        group = list(group)
        subjects = dict.fromkeys(subject for result in group for subject in result.samples)
        rows = [
            [
                result.case.name,
                result.loop,
                format_ratio_cell(result),
                format_target_cell(result),
                *(format_subject_cell(result, subject) for subject in subjects),
            ]
            for result in group
        ]
        tables.append(format_markdown_table([title, "Loop", "Ratio", "Target", *subjects], rows))
    return "\n\n".join(tables)


def format_progress(result):
    """Return `result` as one line for the terminal."""
    medians = [f"{subject} {format_subject_cell(result, subject)}" for subject in result.samples]
    cells = [format_ratio_cell(result), format_target_cell(result), *medians]
    return " | ".join(filter(None, cells)).replace("*", "")
