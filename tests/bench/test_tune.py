"""`python -m jaxloss tune`, with a fake GPU, kernel and timings."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
from fake_gpu import emulate_gpu, use_fake_kernel

import jaxloss
from jaxloss.__main__ import main
from jaxloss._api import linear_loss
from jaxloss._backends import tuning
from jaxloss.bench import isolation
from jaxloss.bench.tune import entries, variants, worker
from jaxloss.bench.tune.cases import Step, TuningCase, create_steps
from jaxloss.bench.tune.command import TuningError, run_tuning
from jaxloss.bench.tune.results import Candidate, Measurement

pytestmark = [
    pytest.mark.usefixtures("unoptimized"),
    pytest.mark.skipif(jax.device_count() > 1, reason="needs one device"),
]
CASE = TuningCase("softmax_cross_entropy", (4, 16))
MATMUL_CASE = TuningCase("linear_cross_entropy, matmul", (8, 24), features=32)
FIRST_CASES = {step.case.loss: step.case for step in reversed(create_steps())}


def read_failures(path):
    (measurement,) = json.loads(path.read_text())["measurements"]
    return {candidate["config"]["mode"]: candidate["failure"] for candidate in measurement["candidates"]}


@pytest.fixture
def in_process(monkeypatch):
    """Run the worker in this process."""

    def run_directly(function, log_path, timeout, deadline, on_message):
        value = function(lambda message: None if isinstance(message, str | None) else on_message(message))
        return isolation.ProcessResult(value)

    monkeypatch.setattr(isolation, "run_in_subprocess", run_directly)
    monkeypatch.setattr(os, "environ", os.environ.copy())


@pytest.mark.extended
def test_only_a_correct_and_faster_candidate_is_written(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    path = tmp_path / "table.json"
    modes = "raises", "crashes", "unsupported", "hangs", "faults", "slower", "good", "incorrect"
    run_tuning(path, [Step(CASE, True)], 250, 8, partial(use_fake_kernel, *modes))
    expected_failures = {
        "raises": "RuntimeError: too much shared memory",
        "crashes": "crashed with exit status -9",
        "unsupported": "the loss did not select the kernel",
        "faults": "RuntimeError: illegal address",
        "hangs": "timed out",
        "incorrect": "incorrect result",
    }
    assert read_failures(path) == expected_failures | {"slower": None, "good": None}
    output = capsys.readouterr().out
    for mode, reason in (expected_failures | {"slower": "not faster"}).items():
        assert f"{CASE}: fake(mode={mode}): left out: {reason}" in output

    with use_fake_kernel("good") as traced_modes:
        jaxloss.load_tuning(path)
        for shape in (4, 16), (8, 16), (3, 16), (4, 17):
            jax.jit(jaxloss.softmax_cross_entropy).lower(np.zeros(shape, "f"), np.zeros(shape[0], int))
            assert traced_modes == ["good"] * (shape[0] >= 4 and shape[1] == 16)
            traced_modes.clear()


@pytest.mark.extended
def test_a_second_run_resumes_an_interrupted_one(tmp_path, capsys, monkeypatch, in_process):
    path, steps = tmp_path / "table.json", [Step(CASE, False), Step(CASE, True)]
    create_context, run_step = partial(use_fake_kernel, "raises", "good", "slower"), worker._run_step

    def run_first_pass(step, *args):
        if step.is_exhaustive:
            raise TimeoutError
        return run_step(step, *args)

    with monkeypatch.context() as patch:
        patch.setattr(worker, "_run_step", run_first_pass)
        run_tuning(path, steps, 250, 8, create_context)
    assert "softmax_cross_entropy float32  4×16*" in capsys.readouterr().out.partition("No time")[2]
    first = json.loads(path.read_text())
    assert (first["skipped"], first["entries"][0]["config"]) == ([str(CASE)], {"mode": "good"})

    run_tuning(path, steps, 250, 8, create_context)
    output, second = capsys.readouterr().out, json.loads(path.read_text())
    assert [mode for mode in ("raises", "good", "slower") if f"{CASE}: fake(mode={mode})" in output] == [
        "slower"
    ]
    assert (second["skipped"], second["entries"]) == ([], first["entries"])

    path.write_text(text := json.dumps(second | {"measured_on": "another GPU"}))
    with pytest.raises(TuningError, match="was measured on another GPU"):
        run_tuning(path, steps, 250, 8, create_context)
    assert path.read_text() == text


@pytest.mark.extended
def test_a_linear_backend_is_checked_once_in_each_variant(tmp_path, monkeypatch, in_process):
    monkeypatch.setattr(variants, "_CLASS_COUNT", 16)
    all_variants = variants.list_variants(MATMUL_CASE)
    assert len(set(map(str, all_variants))) == 9
    monkeypatch.setattr(variants, "list_variants", lambda _: all_variants[-2:])
    monkeypatch.setattr(
        linear_loss, "MatmulConfig", create_config := mock.Mock(wraps=linear_loss.MatmulConfig)
    )
    path = tmp_path / "table.json"
    steps = [Step(replace(MATMUL_CASE, features=count), False) for count in (32, 64)]
    create_context = partial(use_fake_kernel, "raises", linear_modes=("good", "untried"))
    run_tuning(path, steps, 250, 8, create_context)
    assert {call.args[0] for call in create_config.call_args_list} == {False, True}  # is_tied
    assert [
        [
            (len(tried["passed_variants"]), bool(tried["timings"] or tried["failure"]))
            for tried in measurement["candidates"]
        ]
        for measurement in json.loads(path.read_text())["measurements"]
    ] == [[(2, True), (0, False), (0, True)], [(0, True), (0, False), (0, True)]]

    with create_context() as traced_modes:
        jaxloss.load_tuning(path)
        for feature_count, expected in (48, {"good"}), (66, set()):
            hidden, kernel = np.zeros((8, feature_count), "f"), np.zeros((feature_count, 24), "f")
            jax.jit(jaxloss.linear_cross_entropy).lower(hidden, kernel, np.zeros(8, int))
            assert set(traced_modes) == expected
            traced_modes.clear()


@pytest.mark.extended
def test_a_variant_with_options_detects_an_overflow_above_a_loss_of_80(monkeypatch):
    monkeypatch.setattr(variants, "_CLASS_COUNT", 16)
    case = replace(MATMUL_CASE, loss=f"{MATMUL_CASE.loss}, options")
    variant = variants.list_variants(case)[-3]
    assert str(variant) == "options float32 bias tied losses"
    monkeypatch.setattr(variants, "list_variants", lambda _: [variant])
    for mode, expected in ("good", None), ("overflows", "incorrect result"):
        with use_fake_kernel(linear_modes=[mode]):
            measurement = worker.trace_case(case)
            worker._force_candidate(measurement, candidate := measurement.candidates[0])
            worker._check_variants(case, candidate, [], lambda _: None)
        assert candidate.failure == expected


@pytest.mark.extended
def test_the_parent_process_does_not_initialize_jax(tmp_path):
    script = "import jax; from jaxloss.__main__ import main; jax.config.update('jax_platforms', 'x'); main()"
    command = [sys.executable, "-c", script, "tune", tmp_path / "table.json"]
    process = subprocess.run(
        command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True
    )
    assert process.returncode == 1
    assert "no usable GPU: it needs an NVIDIA GPU, but JAX's default device is CPU" in process.stderr
    assert not (tmp_path / "table.json").exists()


def test_an_old_gpu_is_refused(tmp_path, in_process):
    with pytest.raises(TuningError, match=r"no usable GPU: .* not 7\.5"):
        run_tuning(tmp_path / "table.json", [Step(CASE, True)], 250, 8, partial(emulate_gpu, "7.5"))


def test_failed_setups_are_reported_and_write_nothing(tmp_path, monkeypatch, capsys):
    def fail_in_setup(function, log_path, timeout, deadline, on_message):
        on_message(worker.DeviceInfo("8.0", "a GPU", ()))
        on_message(Measurement(str(CASE)))
        return isolation.ProcessResult(failure="out of memory")

    monkeypatch.setattr(isolation, "run_in_subprocess", fail_in_setup)
    with pytest.raises(TuningError, match="no candidate was tried"):
        run_tuning(tmp_path / "table.json", [Step(CASE, True)], 250, 8)
    assert f"{CASE}: setup failed: out of memory" in capsys.readouterr().out
    assert not (tmp_path / "table.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["notes.txt"], "notes.txt exists, and is not the output of an earlier run"),
        (["missing/table.json"], "cannot write to the directory missing"),
        (["notes.txt", "--only", "mse"], "--only matches no case"),
        (["notes.txt", "--only", "("], "--only is not a regular expression"),
        (["notes.txt", "--seconds", "0"], "--seconds must be above 0"),
        (["notes.txt", "--timeout", "nan"], "--timeout must be above 0"),
    ],
)
def test_bad_input_changes_no_file(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("notes")
    with pytest.raises(SystemExit) as error:
        main(["tune", *arguments])
    assert message in f"{error.value} {capsys.readouterr().err}"
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes.txt": "notes"}


def test_every_loss_has_a_band_in_bfloat16_before_any_second_candidate():
    steps = create_steps()
    first_pass = [step.case for step in steps[: [step.is_exhaustive for step in steps].index(True)]]
    assert {case.dtype for case in first_pass} == {"bfloat16"}
    assert {case.loss for case in first_pass} == TuningCase.loss_specs.keys()
    assert len({str(step.case) for step in steps}) == len({step.case for step in steps})


@pytest.mark.extended
def test_every_reference_formula_matches_jaxloss():
    # The benchmarks' tests cover CTC's formula, and a case with options covers the plain one.
    cases = [
        replace(case, shape=(4, 6), dtype="float32", features=min(case.features, 3))
        for name, case in FIRST_CASES.items()
        if "ctc" not in name and f"{name}, options" not in FIRST_CASES
    ]
    for case in cases:
        inputs = case.create_inputs()
        functions = case.build_jaxloss_function(), case.build_optax_functions()["default"]
        actual, expected = jax.jit(lambda *fields, pair=functions: [f(*fields) for f in pair])(*inputs)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, err_msg=str(case))


@pytest.mark.extended
def test_every_candidate_of_the_real_kernels_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # so that no input is sampled on the host
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # Each loss is traced once.
    with emulate_gpu("9.0"):
        measurements = list(map(worker.trace_case, FIRST_CASES.values()))
        table = [
            measurement.create_entry(candidate, 0)
            for measurement in measurements
            for candidate in measurement.candidates
        ]
        assert {entry.backend for entry in table} == worker.selection.KERNELS.keys()
        (tmp_path / "table.json").write_text(json.dumps(tuning.format_table("9.0", "a GPU", table)))
        jaxloss.load_tuning(tmp_path / "table.json")
        assert tuning.get_default_gpu().tuning_table == tuple(table)


def create_measurement(width, options=("labels",), row_count=1, backend="kernel", **results):
    """Each result is a candidate's time, where XLA's is 1, or its failure."""

    def create_candidate(name, result):
        if isinstance(result, str):
            return Candidate(backend, {"name": name}, result)
        timings = [{"p10": 0.95 * value, "seconds": value, "p90": 1.05 * value} for value in (result, 1)]
        return Candidate(backend, {"name": name}, None, {}, *timings)

    candidates = [create_candidate(*item) for item in results.items()]
    return Measurement("", "cross_entropy", False, "bfloat16", options, (row_count, width), candidates)


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ({10: {"a": 0.5}}, [(10, 10, "a")]),
        ({10: {"a": 0.95}}, []),
        ({10: {"a": 0.6, "b": 0.5}, 20: {"a": 0.5}}, [(10, 10, "b"), (11, 20, "a")]),
        ({10: {"a": 0.5}, 20: {"a": 2}, 30: {"a": 0.5}}, [(10, 10, "a"), (30, 30, "a")]),
        ({10: {"a": 0.5}, 20: {"a": "timed out"}}, [(10, 10, "a")]),
        ({10: {"a": 0.5, "b": 0.6}, 20: {"a": "incorrect result", "b": 0.6}}, [(10, 10, "b"), (11, 20, "b")]),
        ({10: {"a": 0.5}, 20: {"a": 0.5, "backend": "other"}}, [(10, 10, "a"), (20, 20, "a")]),
    ],
    ids=["one width", "noise", "fastest", "slower between", "timeout", "incorrect elsewhere", "two kernels"],
)
def test_bands_claim_only_what_was_measured(results, expected):
    table = entries.derive_table([create_measurement(width, **results[width]) for width in results], ())
    assert [(entry.min_class_count, entry.max_class_count, entry.config[0][1]) for entry in table] == expected


def test_bands_of_equal_size_merge():
    measurements = [
        create_measurement(width, row_count=-(-(2**27) // width), a=0.5) for width in (1000, 50257)
    ]
    (entry,) = entries.derive_table(measurements, ())
    assert (entry.min_class_count, entry.max_class_count, entry.min_element_count) == (1000, 50257, 2**27)


def test_an_entry_with_options_does_not_cover_a_slower_plain_call():
    measurements = [create_measurement(width, ("labels", "z_loss"), a=0.5) for width in (10, 30)]
    table = entries.derive_table([*measurements, create_measurement(20, row_count=9, a=2)], ())
    assert [(entry.min_class_count, entry.max_class_count) for entry in table] == [(10, 10), (30, 30)]


@pytest.mark.parametrize(
    ("width", "result", "is_kept"), [(50, 0.5, True), (50, 2, False), (50, "timed out", False), (5, 2, True)]
)
def test_a_packaged_entry_stays_unless_it_is_contradicted(width, result, is_kept):
    entry = tuning.TuningEntry("cross_entropy", False, "bfloat16", ("labels",), 10, None, 0, "kernel", ())
    table = entries.derive_table([create_measurement(width, a=result)], (entry,))
    assert table[-1:] == (entry,) * is_kept


def create_matmul_measurement(width, feature_count, seconds, chunk_loop_seconds=0.9):
    """Of the linear backend "linear", and of "kernel" in the chunk loop."""
    measurement = create_measurement(width, row_count=8, linear=seconds, a=chunk_loop_seconds)
    measurement.candidates[0].backend, measurement.candidates[0].is_linear = "linear", True
    return replace(measurement, is_linear=True, feature_count=feature_count)


PACKAGED_ENTRY = tuning.TuningEntry("cross_entropy", True, "bfloat16", ("labels",), 10, None, 0, "kernel", ())
CORNERS = dict.fromkeys([(10, 100), (10, 300), (30, 100), (30, 300)], (0.5,))


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        (CORNERS, [(10, 30, 100, 300), "packaged"]),
        (CORNERS | {(10, 200): (0.5,)}, [(10, 30, 100, 300), "packaged"]),
        (CORNERS | {(30, 300): (2,)}, [(10, 30, 100, 100), (10, 10, 101, 300), "packaged"]),
        ({(10, 100): (0.5,), (30, 300): (0.5,)}, [(10, 10, 100, 100), (30, 30, 300, 300), "packaged"]),
        (
            {(10, 100): (0.5,), (10, 200): (2,), (10, 300): (0.5,)},
            [(10, 10, 100, 100), (10, 10, 300, 300), "packaged"],
        ),
        ({(10, 100): (0.5,), (10, 300): (0.5, 0.4)}, [(10, 10, 100, 100), "packaged", (10, 10, 101, 300)]),
        ({(10, 100): (0.5,), (10, 300): ("incorrect result",)}, ["packaged"]),
        ({(10, 100): (2, 1.01)}, ["packaged"]),
        ({(10, 100): (2, "timed out")}, []),
    ],
    ids=[
        "corners",
        "partial",
        "slower corner",
        "diagonal",
        "slower between",
        "fallback",
        "incorrect",
        "noise",
        "timeout",
    ],
)
def test_feature_bands_claim_only_what_was_measured(results, expected):
    measurements = [create_matmul_measurement(*sizes, *results[sizes]) for sizes in results]
    table = entries.derive_table(measurements, (PACKAGED_ENTRY,))
    assert [
        "packaged"
        if entry == PACKAGED_ENTRY
        else (entry.min_class_count, entry.max_class_count, entry.min_feature_count, entry.max_feature_count)
        for entry in table
    ] == expected
    assert all(entry.min_token_count == 8 for entry in table if entry != PACKAGED_ENTRY)


def test_a_packaged_linear_backend_keeps_its_rank_unless_the_chunk_loop_was_faster():
    linear_entry = PACKAGED_ENTRY._replace(backend="linear", min_feature_count=100)
    for packaged_table in (linear_entry, PACKAGED_ENTRY), (PACKAGED_ENTRY, linear_entry):
        assert entries.derive_table([], packaged_table) == packaged_table
    measurement = replace(create_measurement(20, a=0.5), is_linear=True)
    assert entries.derive_table([measurement], (linear_entry, PACKAGED_ENTRY))[0] == linear_entry
    table = entries.derive_table(
        [create_matmul_measurement(20, 200, 0.5, 0.4)], (linear_entry, PACKAGED_ENTRY)
    )
    assert (table[0], table[-1]) == (PACKAGED_ENTRY, linear_entry)
