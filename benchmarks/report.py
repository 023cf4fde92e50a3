"""Formats results as a Markdown table."""

from typing import Any

HEADER = (
    "| Work | ms | Times faster than | Over the floor | Compile, s | Temporaries, MB |\n"
    "|---|--:|---|--:|--:|--:|"
)


def _number(value: float | None, scale: float = 1.0) -> str:
    return "" if value is None else f"{float(f'{value * scale:.3g}'):g}"


def format_row(row: dict[str, Any]) -> str:
    """One line of the table."""
    peers = "; ".join(
        f"{peer} {'missing' if ratio is None else _number(round(ratio, 2))}"
        for peer, ratio in row["speedups"].items()
    )
    cells = [
        row["work"],
        _number(row["seconds"], 1e3),
        peers,
        _number(row["over_floor"]),
        "" if row["compile_seconds"] is None else f"{row['compile_seconds']:.1f}",
        "" if row["temporary_bytes"] is None else f"{row['temporary_bytes'] / 1e6:.1f}",
    ]
    return f"| {' | '.join(cells)} |"
