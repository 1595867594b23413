"""The benchmark of `train`."""

import sys

import pytest

import jaxloss
from benchmarks.training import MlpTask
from benchmarks.training_memory import measure_peak_bytes
from jaxloss.bench import training

pytestmark = [pytest.mark.extended, pytest.mark.usefixtures("unoptimized")]


@pytest.mark.parametrize("is_streaming", [False, True])
def test_train_loss_must_match_the_baselines(is_streaming, monkeypatch):
    task = MlpTask("MLP", 8, 4, 6, 0.1, (4, 8, 3), use_adam=True, is_streaming=is_streaming)
    assert len(training.measure_training(task, 0)["contestants"]) == (3 if is_streaming else 5)
    monkeypatch.setattr(jaxloss, "softmax_cross_entropy", lambda logits, _: logits.sum())
    with pytest.raises(AssertionError):
        training.measure_training(task, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_bench_measures_the_peak_memory_of_a_loop():
    assert 2**20 < measure_peak_bytes(training.TrainingTask(step_count=2), "jaxloss") < 2**31
