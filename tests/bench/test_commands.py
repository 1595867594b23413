"""The benchmark commands."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import publish
from benchmarks.gpu import __main__ as gpu_command
from jaxloss.__main__ import main
from jaxloss.bench import cases, isolation, training
from jaxloss.bench.cases import Case

pytestmark = [pytest.mark.extended, pytest.mark.usefixtures("unoptimized")]


def test_bench_writes_a_table_and_json(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(cases, "QUICK_SUITE", [Case("softmax_cross_entropy", (8, 5), "bfloat16", masked=0.3)])
    short_task = training.TrainingTask(step_count=10)
    monkeypatch.setattr(training, "TrainingTask", lambda: short_task)
    main(["bench", "--quick", "--json", str(tmp_path / "results.json")])
    assert "GB/s" in capsys.readouterr().out
    content = json.loads((tmp_path / "results.json").read_text())
    assert {"jax", "optax"} <= content["versions"].keys()
    implementations = content["results"][0]["contestants"]
    assert implementations.keys() == {"jaxloss", "optax", "optax, no cast", "floor"}
    assert implementations["jaxloss"]["loss_error"] < 1e-6 < implementations["optax, no cast"]["loss_error"]


def test_gpu_command_isolates_failures_and_resumes(tmp_path, monkeypatch):
    # The script fails if the parent process initializes JAX, which would reserve GPU memory.
    script = (
        "import sys, jax; from benchmarks.gpu.__main__ import main; "
        "jax.config.update('jax_platforms', 'nonexistent'); sys.exit(main())"
    )
    arguments = [str(tmp_path), "--dry-run", "--only", "faults", "--timeout", "2"]
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=Path(__file__).parents[2], check=True)
    content = json.loads((tmp_path / "results.json").read_text())
    implementations = content["results"][0]["contestants"]
    assert {
        name: metrics.get("failure") for name, metrics in implementations.items() if "seconds" not in metrics
    } == {
        "raises": "ZeroDivisionError: division by zero",
        "zero gradient": "incorrect result",
        "hangs": "timed out",
        "crashes": "crashed with exit status -9",
    }
    assert all(implementations[name]["seconds"] > 0 for name in ("jaxloss", "optax", "floor"))
    assert "in wait" in (tmp_path / "logs" / "faults-mse-4-4.log").read_text()
    assert content["skipped"][0] == "tests: mosaic"

    # A later run repeats a job only with --rerun, and keeps its result if the new attempt fails.
    environment = {key: content[key] for key in ("device", "versions", "platform")}
    monkeypatch.setattr(isolation, "run_in_subprocess", lambda *_: isolation.ProcessResult(environment))
    monkeypatch.setattr(
        gpu_command.comparison, "run_comparison", lambda *_: isolation.ProcessResult(failure="no inputs")
    )
    monkeypatch.setattr(os, "environ", os.environ.copy())
    assert gpu_command.main(arguments) == 0
    assert gpu_command.main([*arguments, "--rerun"]) == 1
    errors = {"faults: mse 4×4": "no inputs"}
    assert json.loads((tmp_path / "results.json").read_text()) == content | {"errors": errors}
    environment["device"] = "another GPU"
    with pytest.raises(SystemExit):
        gpu_command.main(arguments)


def test_jaxloss_failure_is_published(tmp_path, monkeypatch):
    content = json.loads((Path(__file__).parents[2] / "benchmarks" / "results" / "cpu.json").read_text())
    content["results"] = list({result["suite"]: result for result in content["results"]}.values())
    for result in content["results"][:2]:
        result["contestants"]["jaxloss"] = {"failure": "timed out"}
    (tmp_path / "gpu.json").write_text(json.dumps(content))
    monkeypatch.setattr(publish, "OUTPUT_DIRECTORY", tmp_path)
    monkeypatch.setattr(sys, "argv", ["publish", str(tmp_path / "gpu.json")])
    publish.main()
    assert (tmp_path / "gpu.md").read_text().count("| timed out") == 2
