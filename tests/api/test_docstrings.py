"""The docstrings of the public losses are complete."""

import inspect
import re
import subprocess
import sys

import pytest

import jaxloss
from jaxloss._api.docstrings import SHARED_DESCRIPTIONS, add_shared_arguments

EXPORTS = [getattr(jaxloss, name) for name in jaxloss.__all__]
LOSSES = [export for export in EXPORTS if inspect.isfunction(export) and export is not jaxloss.train]


def get_section(documented, title):
    return inspect.getdoc(documented).partition(f"\n{title}:\n")[2].partition("\n\n")[0]


def get_entry_names(documented, title):
    return re.findall(r"^    \*?(\w+): \S", get_section(documented, title), re.MULTILINE)


@pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.__name__)
def test_loss_documents_parameters_result_and_example(loss):
    assert sorted(get_entry_names(loss, "Args")) == sorted(inspect.signature(loss).parameters)
    assert get_section(loss, "Returns")
    assert f"{loss.__name__}(" in get_section(loss, "Examples").partition(">>> ")[2]


@pytest.mark.parametrize("result_type", [jaxloss.Aux, jaxloss.Token])
def test_result_type_documents_fields(result_type):
    assert tuple(get_entry_names(result_type, "Attributes")) == result_type._fields


def test_own_description_overrides_shared_description():
    docstring = "Summary.\n\nArgs:\n    axis: The feature axis."
    assert add_shared_arguments(docstring, ["axis"]) == docstring


def test_parameter_without_shared_description_is_skipped():
    actual = add_shared_arguments("Summary.\n\nArgs:\n    x: Input.", ["x", "scale", "axis"])
    assert actual == f"Summary.\n\nArgs:\n    x: Input.\n    axis: {SHARED_DESCRIPTIONS['axis']}"


@pytest.mark.parametrize("docstring", [None, "Summary."])
def test_docstring_without_args_section_is_unchanged(docstring):
    assert add_shared_arguments(docstring, ["where"]) == docstring


@pytest.mark.extended
def test_import_succeeds_with_docstrings_stripped():
    subprocess.run([sys.executable, "-OO", "-c", "import jaxloss"], check=True)
