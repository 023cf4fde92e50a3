"""Formats results as a Markdown table and a chart."""

import re
from typing import Any

HEADLINES = {
    "Adam step, 1M rows": "Adam step, 1,000,000x64, 8,192 zipf ids, plain",
    "Adagrad step on bags": "Adagrad step, 1,000,000x64, 2,048 bags of 32, zipf ids, plain",
    "embed_id, dense gradient": r"embed_id f\+b, 30,000x128, 15,000 zipf ids",
    "embed_bag, forward": "embed_bag, 4,096 bags of 40, padded, zipf ids",
    "route, 32 experts, even load": r"route f\+b, 32 MLPs .* uniform rows",
    "route, 32 experts, Zipf load": r"route f\+b, 32 MLPs .* zipf rows",
    "switch_rows, 8 branches, Zipf load": r"switch_rows f\+b, 8 MLPs .* zipf rows",
    "loss on 15% of labels": r"loss f\+b, 30,522x256, .* jit",
    "masked_scan, GRU, 28% kept": r"GRU f\+b, \[64, 128, 64\] to 128, long-tailed.*",
    "masking": r"masking f\+b, \[100, 200, 96\].*",
    "multiplex, 16 candidates": r"multiplex f\+b, 16 x \[4096.*",
    "unstack": r"unstack f\+b, .* in 3",
}

HEADER = (
    "| Work | ms | Times as fast as | Over the floor | Compile, s | Temporaries, MB |\n"
    "|---|--:|---|--:|--:|--:|"
)


def _number(value: float | None, scale: float = 1.0) -> str:
    return "" if value is None else f"{float(f'{value * scale:.3g}'):g}"


def ratios(row: dict[str, Any]) -> list[tuple[float, str]]:
    """To each peer that ran, the fastest first."""
    return sorted((ratio, peer) for peer, ratio in row["speedups"].items() if ratio)


def format_row(row: dict[str, Any]) -> str:
    """One line of the table."""
    ran = [f"{peer} {_number(round(ratio, 2))}" for ratio, peer in ratios(row)]
    missing = [f"{peer} missing" for peer, ratio in row["speedups"].items() if ratio is None]
    peers = "; ".join(ran + missing)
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
    return sorted(filter(ratios, rows), key=ratios)[:count]


def draw_chart(rows: list[dict[str, Any]], path: str) -> None:
    """One bar for each headline row, against its fastest peer."""
    import matplotlib.pyplot as plt

    bars = [
        (f"{title} (vs {ratios(row)[0][1]})", ratios(row)[0][0])
        for title, pattern in HEADLINES.items()
        for row in filter(ratios, rows)
        if re.fullmatch(pattern, row["work"])
    ]
    if not bars:
        raise SystemExit("No chart: this run had none of the headline rows.")
    labels, speedups = zip(*reversed(bars), strict=True)
    colors = ["C0" if ratio >= 1 else "C3" for ratio in speedups]
    figure, axes = plt.subplots(figsize=(8, 0.27 * len(bars) + 0.8), layout="constrained")
    axes.barh(labels, [ratio - 1 for ratio in speedups], left=1, color=colors)
    for place, ratio in enumerate(speedups):
        axes.text(max(ratio, 1), place, f" {ratio:.2f}x", verticalalignment="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, max(speedups) * 1.15), xlabel="times as fast as the fastest peer")
    figure.savefig(path, dpi=100)
