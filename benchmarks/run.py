"""Run the published benchmarks against optax, PyTorch and tokamax: `python -m benchmarks.run FILE`."""

import argparse
import json
import re
from pathlib import Path

import jax

from benchmarks import baselines, suites
from benchmarks.training import TRAINING_TASKS, is_large
from benchmarks.training_memory import measure_peak_bytes
from jaxloss.bench import report
from jaxloss.bench.measure import measure
from jaxloss.bench.training import measure_training


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the results file; cases that are not rerun are kept")
    parser.add_argument(
        "--only", default="", metavar="REGEX", help='run the cases whose "suite: name" matches'
    )
    parser.add_argument(
        "--seconds", type=float, default=0.3, help="timing budget per implementation and case"
    )
    parser.add_argument("--seed", type=int, help="random seed of the shapes (default: the published shapes)")
    arguments = parser.parse_args()

    seeds = suites.SEEDS if arguments.seed is None else dict.fromkeys(suites.SEEDS, arguments.seed)
    cases = [(suite, case) for suite, generate in suites.SUITES.items() for case in generate(seeds[suite])]
    previous_results = json.loads(arguments.file.read_text())["results"] if arguments.file.exists() else []
    results = {(result["suite"], result["name"]): result for result in previous_results}

    def save_result(suite: str, result: dict) -> None:
        print(report.table([result]), flush=True)
        results[suite, result["name"]] = {"suite": suite} | result
        environment = report.get_environment(baselines.filter_installed("torch", "tokamax"))
        report.write_json(arguments.file, environment | {"results": list(results.values())})
        jax.clear_caches()

    for suite, case in cases:
        if re.search(arguments.only, f"{suite}: {case}"):
            # PyTorch takes minutes per post-training case on a CPU, so only `benchmarks.gpu` times it.
            extra_builders = () if suite == "post-training" else (baselines.get_builders,)
            save_result(suite, measure(case, arguments.seconds, *extra_builders))
    for task in TRAINING_TASKS:
        if re.search(arguments.only, f"train: {task.name}"):
            extra_loops = {} if is_large(task) else {"torch": baselines.build_training_loop(task)}
            result = measure_training(task, arguments.seconds, **extra_loops)
            if is_large(task):
                for name, metrics in result["contestants"].items():
                    metrics["peak_bytes"] = measure_peak_bytes(task, name)
                    print(f"{name}: peak memory {metrics['peak_bytes'] / 2**20:.0f} MiB")
            save_result("train", result)


if __name__ == "__main__":
    main()
