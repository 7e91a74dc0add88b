"""Checks the manual's Python examples, signatures, links and generated tables."""

import inspect
import re

import numpy as np
import pytest

import vgkern
from benchmarks.tables import MARKED_TABLE, PAGES, render_tables
from python_tests.utils.datasets import TINY_MODEL_FLAGS, write_dataset
from vgkern.cli.main import main


def extract_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's examples share one namespace. An exception, or a failed assert in an example, fails the test."""
    monkeypatch.chdir(tmp_path)
    if page.name == "training.md":
        flags = [*write_dataset(tmp_path), *TINY_MODEL_FLAGS]
        assert main(["train", "--preset=prvg-small", *flags, "--epochs=1", "--out=runs/prvg"]) == 0
        np.save("video.npy", np.random.rand(60, 32))
    namespace = {}
    for example in extract_examples(page):
        exec(example, namespace)


def test_documented_signatures_match_functions(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "api.md").read_text()
    signatures = re.findall(r"^\| `([a-z]\w*)\((.*?)\)` \|", page, re.MULTILINE)
    assert len(signatures) >= 14
    for name, parameters in signatures:
        documented_parameters = inspect.signature(eval(f"lambda {parameters}: None")).parameters.values()
        actual = inspect.signature(getattr(vgkern, name)).parameters.values()
        assert [*documented_parameters] == [parameter.replace(annotation=parameter.empty) for parameter in actual], name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", target.read_text(), re.M)
            ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_figures_come_from_result_files(page):
    text = page.read_text()
    assert render_tables(text) == text, "run python -m benchmarks.tables"
    prose = re.sub(r"```.*?```", "", MARKED_TABLE.sub("", text), flags=re.DOTALL)
    assert not re.findall(r"\d(?:x|\s[µm]s)\b", prose), "a timing or a speedup belongs in a generated table"
