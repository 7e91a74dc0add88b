"""Format tables and their cells."""

from collections.abc import Iterable, Sequence

NO_RESULTS = "`benchmarks/results/` has no results for this table."


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table, or NO_RESULTS if `rows` is empty."""
    if not (rows := list(rows)):
        return NO_RESULTS
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in [header, ["---"] * len(header), *rows])


def join_tables(tables: Iterable[str]) -> str:
    return "\n\n".join(table for table in tables if table != NO_RESULTS) or NO_RESULTS


def format_speedup(speedup: float) -> str:
    return f"{speedup:.0f}x" if speedup >= 20 else f"{speedup:.1f}x" if speedup >= 2 else f"{speedup:.2f}x"


def format_duration(seconds: float) -> str:
    seconds = float(f"{seconds:.3g}")  # rounded first, so that 999.7 µs becomes 1 ms
    unit, unit_seconds = ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{seconds / unit_seconds:.3g} {unit}"
