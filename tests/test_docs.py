"""The manual's code runs, and its tables match the source."""

import os
import re
import runpy
import shlex
import sys

import pytest
from helpers import ROOT, free_port, needs, needs_version, run, script

import gpuguard
from gpuguard._caches.repair import CachesGuard
from gpuguard._settings import FIELDS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = {page.name: page.read_text(encoding="utf-8") for page in PAGES}
OWN_TESTS = ("README.md", "getting-started.md")
RECIPES = {section.partition("\n")[0]: section for section in TEXT["getting-started.md"].split("\n## ")[1:]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", TEXT[page], re.MULTILINE | re.DOTALL)


@pytest.mark.gpu
def test_the_readmes_error_before_and_after(tmp_path):
    (program,), (report, _) = blocks("README.md", "python"), blocks("README.md", "text")
    assert run(sys.executable, script(tmp_path, program), status=1).stderr.endswith(report)
    stock = run(sys.executable, script(tmp_path, program.partition("\n")[2]), status=1).stderr
    assert re.search(r"you get `(.*?)`", TEXT["README.md"])[1] in stock


@needs("torch")
@needs_version("torch", "2.14")
def test_the_readmes_nan_report_is_what_the_manuals_program_prints(tmp_path):
    printed = run(sys.executable, script(tmp_path, blocks("nan.md", "python")[0])).stderr
    assert printed == blocks("nan.md", "text")[0]
    assert printed.startswith(blocks("README.md", "text")[1])


def test_the_settings_page_is_written_from_the_declarations():
    run(sys.executable, ROOT / "tools" / "settings_page.py", "--check")
    assert [name for name in FIELDS if f"| `{name}` |" not in TEXT["reference.md"]] == []


@needs("torch")
@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in TEXT if blocks(page, "python") and page not in OWN_TESTS])
def test_the_other_code_runs(page, tmp_path):
    for code in blocks(page, "python"):
        runner = ["-m", "pytest"] if "def test_" in code else []
        run(sys.executable, *runner, script(tmp_path, code, name="test_page.py"), cwd=tmp_path)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "default::gpuguard.GuardWarning")
@pytest.mark.parametrize("title", [title for title, text in RECIPES.items() if "```python" in text])
def test_a_recipe_prints_what_the_page_says(title, tmp_path, capsys):
    code, printed = re.findall(r"^```\w+\n(.*?)^```", RECIPES[title], re.MULTILINE | re.DOTALL)
    os.environ["SIMULATOR_DEVICES"] = "1"
    os.chdir(tmp_path)
    runpy.run_path(str(script(tmp_path, code)), run_name="__main__")
    assert capsys.readouterr().out.endswith(printed)


@needs("torch")
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="torchrun's store needs libuv")
def test_the_recipe_for_torchrun_and_slurm(tmp_path):
    launch, report, ask = map(shlex.split, "".join(blocks("getting-started.md", "sh")).splitlines())
    program = """
        import os, torch
        torch.nn.functional.embedding(torch.tensor([99 if os.environ["RANK"] == "1" else 0]), torch.zeros(2, 3))
    """
    script(tmp_path, program)
    env = {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": free_port(), "PET_RDZV_BACKEND": "static"}
    launch[launch.index("torchrun") : launch.index("torchrun") + 1] = [sys.executable, "-m", "torch.distributed.run"]
    (tmp_path / ask[-1]).write_text(run(*launch, cwd=tmp_path, env=env, status=1).stderr, encoding="utf-8")
    assert "embedding got id 99" in run(*ask, cwd=tmp_path).stdout
    assert "raised on rank 1:\n  embedding got id 99" in run(*report, cwd=tmp_path).stdout


def test_ci_runs_the_readmes_test_command():
    assert blocks("README.md", "sh")[0].splitlines()[1] in (ROOT / ".ci" / "run").read_text()


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", TEXT[page.name]):
            titles = re.findall(r"^#+ (.*)", (page.parent / path).read_text(encoding="utf-8"), re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_every_name_and_cache_is_documented():
    assert [name for name in gpuguard.__all__ if name not in TEXT["reference.md"]] == []
    status = TEXT["reference.md"].partition("### `status()`")[2]
    assert [name for name in gpuguard.status().guards if f"`{name}`" not in status] == []
    caches = CachesGuard().caches
    assert [c for c in caches if c.variable and f"`{c.name}` | `{c.variable}`" not in TEXT["caches.md"]] == []
