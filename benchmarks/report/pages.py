"""Formats the generated parts of the documentation."""

import statistics

from .tables import format_markdown_table, format_median, format_ratio, format_tables

POOL_PEERS = ("asyncpg.Pool", "psycopg_pool", "SQLAlchemy")
# The README's tables: (the subject of each column, rows of (title, case label, metric)).
HEADLINE_TABLES = [
    (
        ("ResilientPool", *POOL_PEERS),
        [
            ("Reads, 32 tasks", "Pool, loopback: reads, 32 tasks", "value"),
            ("Writes, 32 tasks", "Pool, loopback: writes, 32 tasks", "value"),
            (
                "Errors of 16 readers in a 5 s outage",
                "Recovery of 16 readers: 5 s outage",
                "errors",
            ),
            ("Reads resume after that outage", "Recovery of 16 readers: 5 s outage", "value"),
            ("Reads resume after a black hole", "Recovery of 16 readers: black hole", "value"),
        ],
    ),
    (
        ("ResilientConnection", "asyncpg with a lock"),
        [
            ("Reads, 32 tasks", "Connection, loopback: reads, 32 tasks", "value"),
            ("With 1 ms of delay each way", "Connection, 1 ms delay: reads, 32 tasks", "value"),
        ],
    ),
    (
        ("ResilientConnection", "asyncpg-listen"),
        [
            ("LISTEN resumes after a disconnect", "LISTEN downtime: terminated backend", "value"),
            ("LISTEN resumes after a black hole", "LISTEN downtime: black hole", "value"),
            ("CPU per notification", "CPU per notification in a burst: async handler", "value"),
        ],
    ),
]


def replace_section(page, name, content):
    """Return `page` with `content` between the two HTML comments of the section `name`."""
    start, end = f"<!-- {name}: start -->", f"<!-- {name}: end -->"
    before, _, rest = page.partition(start)
    _, has_end, after = rest.partition(end)
    if not has_end:
        raise ValueError(f"the page must contain {start} and then {end}")
    return f"{before}{start}\n\n{content}\n\n{end}{after}"


def select_summary_results(results):
    """Return the asyncio results of the cases that have a `summary_label`."""
    return [each for each in results if each.case.summary_label and each.loop == "asyncio"]


def format_conditions(results):
    return "\n\n".join(dict.fromkeys(result.conditions for result in results))


def format_results_page(results):
    """Return benchmarks/RESULTS.md."""
    return (
        "# Benchmark results\n\n"
        "`python -m benchmarks.report` generates this page. [The method](../docs/performance.md"
        "#method) defines the figures.\nA target applies to a median ratio, to the median value"
        " if it says so, and otherwise to the worst round."
        " `cpu` is the client process's CPU time per operation.\n\n"
        f"{format_conditions(results)}\n\n{format_tables(results)}\n"
    )


def format_summary(results):
    """Return the table of docs/performance.md, which compares each case with its first peer."""
    rows = []
    for result in results:
        comparison = next(iter(result.get_comparisons()), None)
        subject, peer, *_ = comparison or (*result.samples, None)
        rows.append(
            [
                result.case.summary_label,
                format_median(result, subject),
                peer or "",
                format_median(result, peer) if peer else "",
                format_ratio(result, comparison) if comparison else "",
            ]
        )
    table = format_markdown_table(["Case", "This library", "Peer", "Peer's result", "Ratio"], rows)
    return f"{table}\n\n{format_conditions(results)}"


def format_headlines(results):
    """Return the README's tables, and the cases of `results` in which a peer is faster."""
    by_label = {result.case.label: result for result in results}

    def format_cell(label, subject, metric):
        if label not in by_label:
            raise ValueError(f"no saved result for {label!r}; run that case with --save")
        if metric == "value":
            return format_median(by_label[label], subject)
        return f"{by_label[label].compute_median(subject, metric):,.0f}"

    parts = [
        format_markdown_table(
            ["", *subjects],
            [
                [title, *(format_cell(label, subject, metric) for subject in subjects)]
                for title, label, metric in rows
            ],
        )
        for subjects, rows in HEADLINE_TABLES
    ]
    slower_cases = [
        f"- {result.case.summary_label}: {ratio:.2f}x the speed of {comparison.peer}"
        for result in results
        for comparison in result.get_comparisons()[:1]
        if round(ratio := statistics.median(result.compute_ratios(comparison)), 2) < 1
    ]
    if slower_cases:
        parts += ["It is slower in these cases of the summary:", "\n".join(slower_cases)]
    return "\n\n".join(parts)
