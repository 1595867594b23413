"""`python -m jaxloss` prints the documented examples. `bench` times the losses, and `tune` the kernels."""

import argparse
import re
import signal
from pathlib import Path

import jax
from tqdm import tqdm

import jaxloss
from jaxloss import _examples
from jaxloss.bench import cases, report, training
from jaxloss.bench.measure import measure
from jaxloss.bench.tune.cases import create_steps
from jaxloss.bench.tune.command import TuningError, run_tuning


def main(argv: list[str] | None = None) -> None:
    parser = _create_parser()
    arguments = parser.parse_args(argv)
    if arguments.command == "tune":
        _run_tune(parser, arguments)
        return
    if arguments.command and arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: the directory {arguments.json.parent} does not exist")

    print(f"jaxloss {jaxloss.__version__}, JAX {jax.__version__}, on {report.device_name()}\n")
    if arguments.command is None:
        _examples.print_losses()
        _examples.print_regression()
        _examples.print_classifier()
        return
    suite, seconds = (cases.QUICK_SUITE, 0.15) if arguments.quick else (cases.STANDARD_SUITE, 1.0)
    results = [measure(case, seconds) for case in tqdm(suite, leave=False, disable=None)]
    results.append(training.measure_training(training.TrainingTask(), seconds))
    print(report.table(results))
    print("\nTimes include the gradient unless a case says value. A ratio above 1 means jaxloss is faster.")
    if arguments.json:
        report.write_json(arguments.json, report.get_environment() | {"results": results})


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m jaxloss", description="Print the documented examples.")
    commands = parser.add_subparsers(dest="command")
    add_argument = commands.add_parser("bench", help="time jaxloss against optax").add_argument
    add_argument("--quick", action="store_true", help="a few small cases, in under 30 seconds")
    add_argument("--json", type=Path, metavar="FILE", help="also write the results to FILE")
    add_argument = commands.add_parser("tune", help="check and time the kernels on this GPU").add_argument
    add_argument(
        "output_file", type=Path, metavar="OUTPUT_FILE", help="the tuning table; a second run resumes it"
    )
    add_argument("--seconds", type=float, default=300, help="total time budget (default: %(default)s)")
    add_argument("--timeout", type=float, default=60, help="seconds per candidate (default: %(default)s)")
    add_argument("--only", default="", metavar="REGEX", help='the cases whose "loss dtype shape" matches')
    return parser


def _run_tune(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    for name in ("seconds", "timeout"):
        if not 0 < (value := getattr(arguments, name)) <= 1e6:
            parser.error(f"--{name} must be above 0 and at most 1000000, but is {value}")
    all_steps = create_steps()
    try:
        steps = [step for step in all_steps if re.search(arguments.only, str(step.case))]
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    if not steps:
        losses = "; ".join(dict.fromkeys(step.case.loss for step in all_steps))
        parser.error(f'--only matches no case. One is "{all_steps[0].case}", and the losses are: {losses}')
    try:
        run_tuning(arguments.output_file, steps, arguments.seconds, arguments.timeout)
    except TuningError as error:
        raise SystemExit(f"python -m jaxloss tune: {error}.") from None


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `tune` kills its subprocess
    main()
