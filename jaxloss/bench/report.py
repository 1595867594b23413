"""Benchmark results as a table, a chart and JSON."""

import importlib.metadata
import json
import os
import platform
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING, Any

import jax
from tabulate import tabulate

from jaxloss.bench.measure import ROOFLINE

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def device_name() -> str:
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        return device.device_kind
    return f"CPU ({platform.machine()}, {os.cpu_count()} cores)"


def table(results: list[dict[str, Any]]) -> str:
    """Format one row per implementation. The ratio is its time divided by jaxloss's time."""
    rows = []
    for result in results:
        implementations, case_name = result["contestants"], result["name"]
        jaxloss_seconds = implementations["jaxloss"].get("seconds", float("nan"))
        for name, metrics in sorted(implementations.items(), key=lambda item: item[0] == ROOFLINE):
            label = "roofline" if name == ROOFLINE else name
            if "failure" in metrics:
                rows.append([case_name, f"{label}: {metrics['failure']}"])
                continue
            label += f" ({metrics['formulation']})" if "formulation" in metrics else ""
            seconds, temporary_bytes = metrics["seconds"], metrics.get("temporary_bytes")
            speed = [1e3 * seconds, seconds / jaxloss_seconds, result["bytes"] / seconds / 1e9 or None]
            costs = [metrics.get("compile_seconds"), temporary_bytes and temporary_bytes / 2**20]
            rows.append(
                [case_name, label, *speed, *costs, *map(metrics.get, ["loss_error", "gradient_error"])]
            )
            case_name = ""
    headers = ["case", "", "ms", "ratio", "GB/s", "compile s", "temp MiB", "loss error", "grad error"]
    return tabulate(rows, headers, floatfmt=("", "", ".3f", ".2f", ".1f", ".2f", ".1f", ".0e", ".0e"))


def get_environment(packages: tuple[str, ...] = ()) -> dict[str, Any]:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "optax", *packages)}
    return {"device": device_name(), "versions": versions | {"python": platform.python_version()}}


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replace `path` atomically, with floats rounded to 4 significant digits."""
    rounded = json.loads(json.dumps(content), parse_float=lambda text: float(f"{float(text):.4g}"))
    temporary_path = path.with_name(f"{path.name}.tmp")
    temporary_path.write_text(json.dumps(rounded, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    temporary_path.replace(path)


def has_speedup(result: dict[str, Any]) -> bool:
    return all("seconds" in result["contestants"][name] for name in ("jaxloss", "optax"))


def compute_speedup(result: dict[str, Any]) -> float:
    return result["contestants"]["optax"]["seconds"] / result["contestants"]["jaxloss"]["seconds"]


def chart(results: list[dict[str, Any]], title: str) -> "Figure":
    """Plot each case's speedup over optax. Requires matplotlib."""
    speedups = {result["name"]: [compute_speedup(result)] for result in results if has_speedup(result)}
    return plot_speedups(speedups, title)


def plot_speedups(speedups: dict[str, list[float]], title: str) -> "Figure":
    """Plot a bar for each group's geometric mean and a point for each case, on a logarithmic axis."""
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(9, 1.3 + 0.2 * len(speedups)), layout="constrained")
    for row, ratios in enumerate(speedups.values()):
        mean = geometric_mean(ratios)
        ax.barh(row, mean - 1, left=1, color="#81b1d2" if mean >= 1 else "#eea287")
        colors = ["#16425b" if ratio >= 1 else "#b3261e" for ratio in ratios]
        ax.scatter(ratios, [row] * len(ratios), 10, colors, zorder=3)
        ax.text(1.01, row, f"{mean:.2f}×", transform=ax.get_yaxis_transform(), va="center", fontsize=9)
    ax.axvline(1, color="black", linewidth=1)
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.set_yticks(range(len(speedups)), list(speedups), fontsize=9)
    ax.set_xlabel("speedup over optax or plain JAX; one point per shape")
    ax.set(title=title, ylim=(len(speedups) - 0.4, -0.6))
    ax.spines[["top", "right"]].set_visible(False)
    return figure
