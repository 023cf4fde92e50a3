"""Formats results as a Markdown table and a chart."""

import re
from typing import Any

HEADLINES = {
    "Adam step, 1M rows": "Adam step, 1,000,000x64, 8,192 zipf ids, plain",
    "Adagrad step on bags": "Adagrad step, 1,000,000x64, 2,048 bags of 32, zipf ids, plain",
    "embed_bag": "embed_bag, 4,096 bags of 40, padded, zipf ids",
    "embed_id": r"embed_id f\+b, 30,000x128, 15,000 zipf ids",
    "multiplex, 64 candidates": r"multiplex f\+b, 64 x .*",
    "route, 32 experts": r"route f\+b, 32 MLPs .* uniform rows",
    "masked_scan, GRU": r"GRU f\+b, \[64, 128, 64\] to 128, long-tailed.*",
}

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


def worst(rows: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """The rows with the lowest ratio to their fastest peer."""
    raced = [row for row in rows if any(row["speedups"].values())]
    return sorted(raced, key=lambda row: min(filter(None, row["speedups"].values())))[:count]


def draw_chart(rows: list[dict[str, Any]], path: str) -> None:
    """One bar for each peer of each headline row."""
    import matplotlib.pyplot as plt

    bars = [
        (f"{title} vs {peer}", ratio, f"C{number}")
        for number, (title, pattern) in enumerate(HEADLINES.items())
        for row in rows
        if re.fullmatch(pattern, row["work"])
        for peer, ratio in row["speedups"].items()
        if ratio
    ]
    if not bars:
        raise SystemExit("No chart: this run had none of the headline rows.")
    labels, ratios, colors = zip(*reversed(bars), strict=True)
    figure, axes = plt.subplots(figsize=(8, 0.22 * len(bars) + 0.8), layout="constrained")
    drawn = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colors)
    axes.bar_label(drawn, [f"{ratio:.1f}x" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlim=(min(1, *ratios) / 2, max(ratios) * 3),
        xlabel="times faster than the peer",
    )
    figure.savefig(path, dpi=100)
