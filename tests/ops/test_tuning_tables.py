"""`load_tuning`, and the format of the tuning tables."""

import json
import re
from importlib import resources

import jax
import numpy as np
import pytest
from fake_gpu import emulate_gpu, use_fake_kernel

import jaxloss
from jaxloss._backends import tuning
from jaxloss._jax import compat

pytestmark = pytest.mark.usefixtures("unoptimized")
CONFIG = {"warpgroup_count": 2, "unroll": 4, "cache_bytes": 1024, "cluster_size": 1, "prefetch": False}
ENTRY = {
    "op": "cross_entropy",
    "is_linear": False,
    "dtype": "float32",
    "options": ["labels"],
    "min_class_count": 0,
    "max_class_count": None,
    "min_element_count": 0,
    "backend": "label_kernel",
    "config": CONFIG,
}


def format_table(entry=None, **fields):
    content = {"format_version": 1, "compute_capability": "9.0", "entries": [ENTRY | (entry or {})]}
    return json.dumps(content | fields)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.json"


@pytest.fixture
def emulated_hopper(monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # These tests trace nothing.
    with emulate_gpu("9.0"):
        yield


@pytest.mark.skipif(jax.device_count() > 1, reason="needs one device")
@pytest.mark.parametrize(
    "loss", [jaxloss.softmax_cross_entropy, jax.jit(jaxloss.softmax_cross_entropy)], ids=["eager", "jit"]
)
@pytest.mark.extended
def test_a_function_that_has_run_follows_each_new_table(path, loss):
    arguments = np.zeros((2, 4), np.float32), np.arange(2)
    with use_fake_kernel("good") as traced_modes:
        loss(*arguments)
        for mode in ("first", "second"):
            path.write_text(
                format_table({"backend": "fake", "config": {"mode": mode}}, compute_capability="8.0")
            )
            jaxloss.load_tuning(path)
            assert loss(*arguments) == pytest.approx(np.log(4))
    assert traced_modes == ["first", "second"]


def test_every_packaged_table_loads(monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    for table_path in (resources.files("jaxloss._backends.mosaic_gpu") / "tables").glob("*.json"):
        capability = json.loads(table_path.read_text())["compute_capability"]
        with emulate_gpu(capability):
            jaxloss.load_tuning(table_path)
            assert tuning.get_default_gpu().tuning_table == tuning.load_packaged_tables()[capability]


def test_a_table_without_the_optional_fields_is_written_unchanged():
    content = json.loads(format_table(measured_on="a GPU"))
    capability, table = tuning.parse_table(content)
    assert json.loads(json.dumps(tuning.format_table(capability, "a GPU", table))) == content
    assert table[0].covers_sizes((1, 2), 4096)


def test_a_linear_entry_covers_only_its_features_and_tokens():
    bounds = {"is_linear": True, "min_feature_count": 8, "max_feature_count": 16, "min_token_count": 6}
    _, (entry,) = tuning.parse_table(json.loads(format_table(bounds)))
    feature_counts = 7, 8, 16, 17, None, *jax.export.symbolic_shape("features")
    assert [count for count in feature_counts if entry.covers_sizes((2, 3, 99), count)] == [8, 16]
    assert not entry.covers_sizes((5, 99), 8)


def test_a_linear_kernel_is_probed_at_a_feature_count_of_its_band(path, monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    entry = {
        "is_linear": True,
        "backend": "fake_linear",
        "config": {"mode": "good"},
    }
    with use_fake_kernel(linear_modes=["good"]):
        path.write_text(format_table(entry | {"min_feature_count": 768}, compute_capability="8.0"))
        jaxloss.load_tuning(path)
        path.write_text(format_table(entry | {"min_feature_count": 769}, compute_capability="8.0"))
        with pytest.raises(ValueError, match="fake_linear cannot run: it needs an even feature count"):
            jaxloss.load_tuning(path)


def test_a_loaded_table_replaces_the_packaged_one(emulated_hopper, path):
    path.write_text(format_table(entries=[]))
    jaxloss.load_tuning(str(path))
    assert tuning.get_default_gpu().tuning_table == ()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_loads_on_an_untested_jax_in_any_unicode_encoding(
    emulated_hopper, path, monkeypatch, encoding
):
    monkeypatch.setattr(compat, "HAS_TESTED_MOSAIC", False)
    path.write_text(format_table(), encoding)
    jaxloss.load_tuning(path)
    assert [dict(entry.config) for entry in tuning.get_default_gpu().tuning_table] == [CONFIG]


INVALID_TABLES = {
    "invalid JSON: Expecting value: line 1": "",
    "the table must be a JSON object, but is []": "[]",
    'the table has no field "format_version"': "{}",
    '"format_version" of the table must be 1 for this version of jaxloss': '{"format_version": 2}',
    'compute capability "8.0", but the default GPU has "9.0"': format_table(compute_capability="8.0"),
    '"entries" of the table must be a list': format_table(entries=ENTRY),
    'entries[1] has no field "op"': format_table(entries=[ENTRY, {}]),
    'entries[0] has the unknown field "speed"': format_table({"speed": 2}),
    '"is_linear" of entries[0] must be true or false, but is "false"': format_table({"is_linear": "false"}),
    '"options" of entries[0] must be a list of strings': format_table({"options": "labels"}),
    "must be a non-negative integer, but is -1": format_table({"min_element_count": -1}),
    "must be a positive integer or null, but is 0": format_table({"max_class_count": 0}),
    'is above its "max_class_count"': format_table({"min_class_count": 9, "max_class_count": 8}),
    '"min_feature_count" of entries[0] must be a non-negative integer': format_table(
        {"min_feature_count": None}
    ),
    '"max_feature_count" of entries[0] must be a positive integer': format_table({"max_feature_count": 0}),
    'is above its "max_feature_count"': format_table({"min_feature_count": 9, "max_feature_count": 8}),
    'has a "min_token_count", so its "is_linear" must be true': format_table({"min_token_count": 8}),
    'unknown op "softmax"; available: ': format_table({"op": "softmax"}),
    'unknown backend "triton"; available: ': format_table({"backend": "triton"}),
    'unknown dtype "bf16"; available: bfloat16': format_table({"dtype": "bf16"}),
    'unknown option "label_smoothing"': format_table({"options": ["labels", "label_smoothing"]}),
    "lists calls that label_kernel cannot run": format_table({"op": "kl_divergence"}),
    "has the config fields ['stages'], but label_kernel takes": format_table({"config": {"stages": 2}}),
    'invalid config value "unroll": "4"': format_table({"config": CONFIG | {"unroll": "4"}}),
    'invalid config value "unroll": 0': format_table({"config": CONFIG | {"unroll": 0}}),
}


@pytest.mark.parametrize("message", INVALID_TABLES)
def test_an_invalid_table_raises_and_changes_nothing(emulated_hopper, path, message):
    path.write_text(format_table())
    jaxloss.load_tuning(path)
    expected = tuning.get_default_gpu()
    path.write_text(INVALID_TABLES[message])
    with pytest.raises(ValueError, match=rf"table\.json: .*{re.escape(message)}"):
        jaxloss.load_tuning(path)
    assert tuning.get_default_gpu() == expected


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a host with no GPU")
def test_a_table_needs_a_gpu(path):
    path.write_text(format_table())
    with pytest.raises(ValueError, match="the default device is no NVIDIA GPU"):
        jaxloss.load_tuning(path)
