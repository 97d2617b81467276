"""The figure of `benchmarks claims --plot`: one panel for each of the six claims."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.support.reporting import ResultTable

BLUE, ORANGE = "#2b6cb0", "#dd6b20"
COLLAPSE_PANEL, TEMPERATURE_PANEL = 0, 2


def save_claims_plot(
    tables: Mapping[str, ResultTable], variance_curves: Mapping[str, Sequence[float]], path: Path
) -> None:
    """Write a 2×3 figure to `path`.

    Args:
        tables: The results of the six claims in order, by panel title.
        variance_curves: The per-step embedding variance of the two runs of the collapse claim.
        path: The output file. Its suffix selects the image format.
    """
    figure = Figure(figsize=(12, 6.4), layout="constrained")
    panels = figure.subplots(2, 3).ravel()
    for index, (panel, title) in enumerate(zip(panels, tables, strict=True)):
        panel.set_title(title, loc="left", fontweight="bold")
        panel.spines[["top", "right"]].set_visible(False)
        if index == COLLAPSE_PANEL:
            _plot_variance_curves(panel, variance_curves)
        elif index == TEMPERATURE_PANEL:
            _plot_alignment_against_uniformity(panel, tables[title])
        else:
            _plot_map_bars(panel, tables[title])
    figure.savefig(path, dpi=80)


def _plot_variance_curves(panel: Axes, variance_curves: Mapping[str, Sequence[float]]) -> None:
    for (label, curve), color in zip(variance_curves.items(), (ORANGE, BLUE), strict=True):
        panel.semilogy(curve, label=label, color=color)
    panel.set(xlabel="step", ylabel="total variance")
    panel.legend(frameon=False)


def _plot_alignment_against_uniformity(panel: Axes, rows_by_temperature: ResultTable) -> None:
    uniformities = [row["uniformity"] for row in rows_by_temperature.values()]
    alignments = [row["alignment"] for row in rows_by_temperature.values()]
    panel.plot(uniformities, alignments, color="lightgrey")
    for temperature, row in rows_by_temperature.items():
        label = f"τ = {temperature}: mAP {row['mAP']:.3f}"
        panel.plot(row["uniformity"], row["alignment"], "o", label=label)
    panel.legend(frameon=False, fontsize=9)
    panel.set(xlabel="uniformity (lower is better)", ylabel="alignment (lower is better)")


def _plot_map_bars(panel: Axes, table: ResultTable) -> None:
    bars = panel.barh(list(table), [row["mAP"] for row in table.values()], 0.6, color=BLUE)
    panel.bar_label(bars, fmt="%.3f", padding=3)
    panel.invert_yaxis()
    panel.margins(x=0.15)
    panel.set_xlabel("mAP")
