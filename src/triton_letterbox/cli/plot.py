"""The chart that `perf` draws."""

from collections.abc import Sequence
from pathlib import Path

from triton_letterbox.deploy.perf_analyzer import Measurement


def plot(path: Path, title: str, results: Sequence[Measurement]) -> None:
    """Write a chart of latency against throughput. Raises ImportError without matplotlib."""
    from matplotlib.figure import Figure  # only the extra `plot` installs it

    levels, rates, p50_ms, p99_ms = zip(*results, strict=True)
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(rates, p50_ms, "o-", color="#1f6fc0", label="p50")
    axes.plot(rates, p99_ms, "s--", color="#d9730d", label="p99")
    for level, rate, latency in zip(levels, rates, p99_ms, strict=True):
        axes.annotate(
            str(level), (rate, latency), xytext=(-4, 7), textcoords="offset points", ha="right"
        )
    axes.set(xlabel="Images per second", ylabel="Latency in ms")
    axes.set(xlim=(0, 1.08 * max(rates)), ylim=(0, 1.12 * max(p99_ms)))
    axes.set_title(title, fontsize=11, parse_math=False)
    axes.legend(title="Numbers are requests in flight", loc="upper left", alignment="left")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
