"""Generate a device's page and chart in docs/results: `python -m benchmarks.publish FILE`."""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from tabulate import tabulate

from benchmarks.cases import JAXLOSS_NO_DONATION
from jaxloss.bench import report
from jaxloss.bench.measure import OPTAX_NO_CAST, ROOFLINE, is_jaxloss

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs" / "results"
SUITE_TITLES = {
    "targets": "The kernels against optax",
    "baselines": "The kernels against PyTorch",
    "classification": "Classification losses",
    "domains": "Forecasting, detection, embeddings, segmentation and speech recognition",
    "general": "Other losses and call modes",
    "linear": "`linear_cross_entropy`",
    "post-training": "Distillation and reinforcement learning, against materialized logits",
    "train": "`train`, against hand-written loops",
}
SLOWDOWN_THRESHOLD = 1 / 1.05


def find_fastest_baseline(result: dict[str, Any]) -> tuple[str, float]:
    """Return the fastest accurate baseline, and its time divided by jaxloss's time."""
    times = {
        name: metrics["seconds"] for name, metrics in result["contestants"].items() if "seconds" in metrics
    }
    ratios = {
        name: seconds
        / times[
            JAXLOSS_NO_DONATION if name.startswith("torch") and JAXLOSS_NO_DONATION in times else "jaxloss"
        ]
        for name, seconds in times.items()
        if name not in (ROOFLINE, OPTAX_NO_CAST) and not is_jaxloss(name)
    }
    return min(ratios.items(), key=lambda item: item[1], default=("none fits in memory", float("inf")))


def _create_row(result: dict[str, Any]) -> dict[str, Any]:
    implementations = result["contestants"]
    if failure := implementations["jaxloss"].get("failure"):
        return {"case": result["name"], "ms": failure}
    jaxloss_metrics, (baseline, ratio) = implementations["jaxloss"], find_fastest_baseline(result)

    def format_ratio(name: str) -> str | None:
        metrics = implementations.get(name)
        return metrics and (
            metrics.get("failure") or f"{metrics['seconds'] / jaxloss_metrics['seconds']:.2f}"
        )

    def format_memory(name: str) -> str | None:
        size = implementations[name].get("temporary_bytes")
        return None if size is None else f"{size / 2**20:.0f}"

    return {
        "case": result["name"],
        "ms": f"{1e3 * jaxloss_metrics['seconds']:.3g}"
        if jaxloss_metrics["seconds"] < 1
        else f"{1e3 * jaxloss_metrics['seconds']:.0f}",
        "optax": format_ratio("optax"),
        "optax, no cast": format_ratio(OPTAX_NO_CAST),
        "tokamax": format_ratio("tokamax"),
        "torch fused": format_ratio("torch fused"),
        "liger": format_ratio("liger"),
        "jaxloss XLA": format_ratio("jaxloss xla"),
        "jaxloss Mosaic": format_ratio("jaxloss mosaic"),
        "fastest baseline": f"{ratio:.2f} {baseline}"
        if ratio >= SLOWDOWN_THRESHOLD
        else f"**{ratio:.2f}** {baseline}",
        "roofline": format_ratio(ROOFLINE),
        "compile s": f"{jaxloss_metrics['compile_seconds']:.2f}"
        if "compile_seconds" in jaxloss_metrics
        else None,
        "temp MiB": format_memory("jaxloss"),
        "optax temp MiB": format_memory("optax"),
    }


def _format_table(results: list[dict[str, Any]]) -> str:
    rows = [_create_row(result) for result in results]
    columns = [column for column in max(rows, key=len) if any(row.get(column) for row in rows)]
    return tabulate(
        [[row.get(column) for column in columns] for row in rows], columns, "github", disable_numparse=True
    )


def _group_results(results: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Group the jitted value-and-gradient results by every attribute except the shape."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for result in results:
        case = result["case"]
        is_summarized = result["suite"] != "baselines" and case.get("gradient") and case["call"] == "jit"
        if is_summarized and report.has_speedup(result):
            tags = {
                "soft targets": case["soft"],
                "options": case["options"],
                "masked": case["masked"],
                case["dtype"]: case["dtype"] != "float32",
            }
            groups.setdefault(", ".join([case["loss"], *filter(tags.get, tags)]), []).append(result)
    return dict(
        sorted(groups.items(), key=lambda item: -geometric_mean(map(report.compute_speedup, item[1])))
    )


def _format_summary(results: list[dict[str, Any]]) -> str:
    rows = []
    for group, cases in _group_results(results).items():
        ratios, baseline_ratios = (
            list(map(report.compute_speedup, cases)),
            (find_fastest_baseline(result)[1] for result in cases),
        )
        rows.append(
            (
                group,
                len(cases),
                geometric_mean(ratios),
                min(ratios),
                max(ratios),
                geometric_mean(baseline_ratios),
            )
        )
    headers = [
        "jitted value and gradient",
        "cases",
        "optax, geometric mean",
        "minimum",
        "maximum",
        "fastest baseline, geometric mean",
    ]
    timed = [result for result in results if "seconds" in result["contestants"]["jaxloss"]]
    slower_count = sum(find_fastest_baseline(result)[1] < SLOWDOWN_THRESHOLD for result in timed)
    return (
        tabulate(rows, headers, "github", floatfmt=".2f")
        + f"\n\nOf the {len(timed)} cases below, {slower_count} are more than 5% slower than their fastest "
        "baseline. They are in bold."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    path = parser.parse_args().file
    content = json.loads(path.read_text())
    if content.get("dry_run"):
        parser.error(f"{path} is from a dry run, whose timings are not meaningful")
    results, versions = content["results"], ", ".join(map(" ".join, content["versions"].items()))

    speedups = {
        group: list(map(report.compute_speedup, cases)) for group, cases in _group_results(results).items()
    }
    figure = report.plot_speedups(speedups, f"{content['device']}, JAX {content['versions']['jax']}")
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    figure.savefig(OUTPUT_DIRECTORY / f"{path.stem}.png", dpi=100)
    parts = [
        f"# Results: {content['device']}",
        f"Generated by `python -m benchmarks.publish benchmarks/results/{path.name}`. Versions: {versions}.",
        "`ms` is jaxloss's median time for the value with its gradient, unless the case says value. "
        "The ratios are each baseline's time divided by that: above 1, jaxloss is faster. "
        "See [the method](../benchmarks.md).",
        f"![Speedup over optax]({path.stem}.png)",
        _format_summary(results),
    ]
    for suite, title in SUITE_TITLES.items():
        if suite_results := [result for result in results if result["suite"] == suite]:
            parts += [f"## {title}", _format_table(suite_results)]
    (OUTPUT_DIRECTORY / f"{path.stem}.md").write_text("\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
