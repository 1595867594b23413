"""The code in the README and the manual, and the command line."""

import re
from pathlib import Path

import pytest

import jaxloss
from jaxloss.__main__ import main

pytestmark = pytest.mark.usefixtures("unoptimized")
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_code_blocks(page)], ids=lambda page: page.name
)
@pytest.mark.extended
def test_code_runs(page):
    """The pages contain their own assertions."""
    namespace = {"__name__": page.stem}
    for block in read_code_blocks(page):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_code_blocks(page)], ids=lambda page: page.name
)
def test_code_asserts_something(page):
    assert "assert" in read_code_blocks(page)[-1]


def test_the_readme_example_detects_an_incorrect_loss(monkeypatch):
    original_loss = jaxloss.softmax_cross_entropy
    monkeypatch.setattr(
        jaxloss, "softmax_cross_entropy", lambda *args, **keywords: 2 * original_loss(*args, **keywords)
    )
    with pytest.raises(AssertionError):
        exec(read_code_blocks(ROOT / "README.md")[0], {})


def test_the_nnx_recipe_uses_bfloat16_matmuls():
    setup, recipe, *_ = read_code_blocks(ROOT / "docs" / "language-models.md")
    namespace = {"__name__": "recipe"}
    exec(setup + recipe.partition("assert")[0], namespace)
    text = namespace["train_step"].lower(*map(namespace.get, ("model", "optimizer", "tokens"))).as_text()
    operand_dtypes = re.findall(r"dot_general.*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", text)
    assert set(operand_dtypes) == {("bf16", "bf16")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_export_is_in_the_reference():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in jaxloss.__all__ if f"`{name}" not in text] == []


def test_the_command_prints_the_documented_examples(capsys):
    main([])
    text = capsys.readouterr().out
    for expected in ("0.085000", "0.229443", "0.417030", "loss 2.75", "w = 2.0000"):
        assert expected in text
    regression, classifier = text.split("Classifier")
    assert regression.count("epoch") == 10
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", classifier)]
    assert len(losses) == 50
    assert losses == sorted(set(losses), reverse=True)
    assert sum(map(float, classifier.split("probabilities")[1].split())) == pytest.approx(1, abs=1e-3)
