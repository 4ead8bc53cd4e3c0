"""The manual's code runs, and its tables match the source."""

import re
import sys

import pytest
from helpers import ROOT, needs, run, script

import gpuguard
from gpuguard._caches.guard import CachesGuard
from gpuguard._settings import FIELDS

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
    assert [name for name in (*gpuguard.__all__, *FIELDS) if name not in TEXT["interface.md"]] == []
    caches = CachesGuard().caches
    assert [c for c in caches if c.variable and f"`{c.name}` | `{c.variable}`" not in TEXT["caches.md"]] == []
