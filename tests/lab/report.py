"""Prints a benchmark's figures as a Markdown table."""

from typing import NamedTuple


class Row(NamedTuple):
    label: str
    figures: list[float | None]
    is_met: bool = True


def table(heading: list[str], rows: list[Row]) -> int:
    """Returns the exit status: 1 if a row misses its bound."""
    print(f"\n| {' | '.join(heading)} |\n|---|{'---:|' * (len(heading) - 1)}")
    for row in rows:
        cells = ["" if figure is None else f"{figure:,.{2 if figure < 100 else 0}f}" for figure in row.figures]
        print(f"| {' | '.join([row.label, *cells])}{'' if row.is_met else ' MISSED'} |", flush=True)
    return 0 if all(row.is_met for row in rows) else 1
