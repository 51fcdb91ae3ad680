"""The layers, the docstrings, and the code in the manual."""

import ast
import contextlib
import inspect
import io
import re
from pathlib import Path

import pytest

import iqlearn as iq

ROOT = Path(__file__).parents[1]
LAYERS = [
    "common",
    "numerics",
    "design",
    "estimators",
    "inference",
    "reporting",
    "models",
    "simulate",
]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]
PUBLIC = [
    getattr(module, name)
    for module in (iq, iq.simulate)
    for name in module.__all__
    if name != "simulate"
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (each.name.split(".") for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), each.name] for each in node.names)


@pytest.mark.parametrize("public", PUBLIC, ids=lambda each: each.__name__)
def test_every_public_name_has_an_example_and_documented_members(public):
    assert "Examples\n--------\n>>>" in inspect.getdoc(public)
    members = inspect.getmembers(
        public, lambda each: inspect.isfunction(each) or isinstance(each, property)
    )
    assert not [name for name, member in members if name[0] != "_" and not inspect.getdoc(member)]


@pytest.mark.parametrize("page", PAGES, ids=lambda each: each.name)
def test_the_code_in_a_page_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, printed = page.read_text("utf-8"), io.StringIO()
    with contextlib.redirect_stdout(printed):
        exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    for shown in re.findall(r"```text\n(.*?)```", text, re.DOTALL):
        assert " ".join(shown.split()) in " ".join(printed.getvalue().split())
