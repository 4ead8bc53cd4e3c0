"""The manual's code runs, and its tables and the layout match the source."""

import ast
import re
import sys

import pytest
from helpers import ROOT, needs, run, script

import gpuguard
from gpuguard._caches.table import CACHES
from gpuguard._settings import Settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = {page.name: page.read_text(encoding="utf-8") for page in PAGES}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", TEXT[page], re.MULTILINE | re.DOTALL)


@pytest.mark.gpu
def test_the_readmes_error_before_and_after(tmp_path):
    program, (before, after) = blocks("README.md", "python")[0], blocks("README.md", "text")
    assert run(sys.executable, script(tmp_path, program), status=1).stderr.endswith(after)
    assert before in run(sys.executable, script(tmp_path, program.partition("\n")[2]), status=1).stderr


@needs("torch")
@pytest.mark.parametrize("page", [page for page in TEXT if blocks(page, "python")])
def test_the_other_code_runs(page, tmp_path):
    for code in blocks(page, "python")[page == "README.md" :]:
        runner = ["-m", "pytest"] if "def test_" in code else []
        run(sys.executable, *runner, script(tmp_path, code, name="test_page.py"), cwd=tmp_path)


def test_ci_runs_the_readmes_test_command():
    assert blocks("README.md", "sh")[0].splitlines()[1] in (ROOT / ".ci" / "run").read_text()


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", TEXT[page.name]):
            titles = re.findall(r"^#+ (.*)", (page.parent / path).read_text(encoding="utf-8"), re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_every_name_setting_and_cache_is_documented():
    assert [name for name in (*gpuguard.__all__, *Settings._fields) if name not in TEXT["interface.md"]] == []
    assert [c for c in CACHES if c.variable and f"`{c.name}` | `{c.variable}`" not in TEXT["caches.md"]] == []


def test_imports_point_down_the_layout_and_only_one_layer_imports_torch():
    rows = re.findall(r"^\| (`.*?`) \|", TEXT["architecture.md"], re.MULTILINE)
    level = {name: number for number, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    for path in (package := ROOT / "src" / "gpuguard").rglob("*.py"):
        parts = path.relative_to(package).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or alias.name for alias in node.names]
                layers = {name.partition(".")[0] for name in names}
                assert "torch" not in layers or parts[0] == "_torch", path
                if getattr(node, "level", 0) == len(parts):
                    assert all(level.get(layer, 0) >= level.get(parts[0], 0) for layer in layers), path
