"""Every example in the docs, the docstrings and `examples/` runs, and prints what is shown."""

import doctest
import inspect
import re
from pathlib import Path

import pytest
import torch
from support import python

import torchseterr

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
EXAMPLES = {
    f"{page.stem}-{number}": block
    for page in PAGES
    for number, block in enumerate(BLOCK.findall(page.read_text()))
}


@pytest.mark.parametrize("name", torchseterr.__all__)
def test_docstrings(name):
    names = {each: getattr(torchseterr, each) for each in torchseterr.__all__} | {"torch": torch}
    text = names[name].__doc__
    assert text
    test = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    assert doctest.DocTestRunner().run(test).failed == 0


def test_help_opens_with_a_short_signature_that_has_every_keyword():
    assert len(str(inspect.signature(torchseterr.seterr))) < 130
    assert {"all", "allow", "deferred", "skip"} <= inspect.signature(
        torchseterr.errstate
    ).parameters.keys()


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_block_prints_the_text_after_it(name, tmp_path):
    code, shown = EXAMPLES[name]
    (tmp_path / "train.py").write_text(code)
    result = python("train.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, shown), result.stderr


def test_the_first_example_prints_the_readmes_report():
    result = python(ROOT / "examples/first_fault.py")
    assert f"```text\n{result.stdout}```" in PAGES[0].read_text()


def test_the_guarded_example_diverges_by_itself_and_replays(tmp_path):
    result = python(ROOT / "examples/guarded_training.py", cwd=tmp_path)
    assert re.search(r"step [2-9]\d\d: nothing was updated", result.stdout)
    assert "The fault recurs" in result.stdout


@pytest.mark.download
def test_the_flan_t5_example(tmp_path):
    result = python(ROOT / "examples/flan_t5_float16.py", cwd=tmp_path)
    assert "the loss is nan" in result.stdout
    assert "encoder.block.6.layer.1.DenseReluDense.wo" in result.stdout
    assert (tmp_path / "flan-t5.html").exists()
