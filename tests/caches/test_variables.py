"""A cache's variable is read as its author meant it."""

import os
import sys

import pytest
from helpers import needs
from sites import OPTIONAL

from gpuguard._caches import paths
from gpuguard._caches.repair import CachesGuard

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"), needs("torch", "cupy")]
VARIABLES = {cache.name: cache.variable for cache in CachesGuard().caches if cache.variable}


def odd_names(site):
    return [path for path in site.files() if set(path.name) & set("$~")]


@pytest.mark.parametrize(("value", "folder"), [("~/c", "home/c"), ("'{}/c'", "c"), (" ", "home/.cupy/kernel_cache")])
def test_a_variable_is_read_as_it_was_meant(site, value, folder):
    site.env["CUPY_CACHE_DIR"] = value.format(site.folder)
    assert site.install()["cupy"] == ("ok", site.folder / folder)
    assert site.use("install", "cupy") == {}
    assert [path.parent for path in site.files(".cubin")] == [site.folder / folder]


def test_a_library_takes_a_reference_literally_even_if_install_comes_second(site):
    site.env |= {"CUPY_CACHE_DIR": "$SCRATCH/k", "SCRATCH": site.make("scratch")}
    assert site.use("cupy", "install") == {}
    assert odd_names(site) == [site.work / "$SCRATCH"]
    assert site.use("unknown_version", "install", "cupy") == {}  # the first step imports CuPy
    assert {path.parent for path in site.files(".cubin")} == {site.work / "$SCRATCH/k", site.folder / "scratch/k"}


@pytest.mark.parametrize(
    "spelling", ["$SCRATCH/{}", "${{SCRATCH}}/{}", "$(SCRATCH)/{}", '"$NESTED/{}"', "~/../$LEAF/{}"]
)
def test_every_caches_variable_is_expanded(site, spelling):
    site.add_packages(*OPTIONAL)
    site.env |= {variable: spelling.format(name) for name, variable in VARIABLES.items()}
    site.env |= {"SCRATCH": site.make("scratch"), "NESTED": "$SCRATCH", "LEAF": "scratch"}
    caches = site.install(after=f"assert not any('$' in os.environ[name] for name in {[*VARIABLES.values()]})")
    assert [name for name in VARIABLES if not caches[name][1].is_relative_to(site.folder / "scratch" / name)] == []
    assert (site.stderr, odd_names(site)) == ("", [])


@pytest.mark.parametrize("spelling", ["$UNSET/k", "{}/$EMPTY/k", "${{UNSET:-/tmp}}/k", "{}/$(whoami)", "~nobody-has/k"])
def test_a_variable_that_cannot_be_expanded_is_overridden_with_a_warning(site, spelling):
    site.add_packages(*OPTIONAL)
    site.env |= dict.fromkeys(VARIABLES.values(), value := spelling.format(site.temp)) | {"EMPTY": ""}
    caches = site.install(after=f"assert {value!r} not in os.environ.values()")
    assert {caches[name][0] for name in VARIABLES} == {"redirected"}
    assert site.stderr.count("which cannot be expanded") == len(VARIABLES)
    assert odd_names(site) == []


@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "HOME", "TRITON_HOME", "TMPDIR", "GPUGUARD_CACHE_DIR"])
def test_a_reference_in_a_variable_that_the_caches_follow_names_no_folder(site, variable):
    site.add_packages(*OPTIONAL)
    (site.home / ".cupy").touch()  # so that a fallback is needed
    site.env[variable] = f"{site.temp}/$USER/c"
    caches = site.install()
    assert caches["cupy"][0] == "redirected"
    assert [name for name, (_, path) in caches.items() if "$" in str(path)] == odd_names(site) == []


def test_a_folder_that_really_has_a_dollar_in_its_name_is_left_alone(site):
    site.env |= {"HOME": site.make("host$"), "CUPY_CACHE_DIR": site.make("a$HOME.b") / "not yet"}
    caches = site.install(before="variables = dict(os.environ)", after="assert variables == os.environ")
    assert (caches["cupy"], site.stderr) == (("ok", site.env["CUPY_CACHE_DIR"]), "")


@needs("hypothesis")
def test_normalizing_expands_all_or_nothing_and_is_done_in_one_go():
    from hypothesis import given
    from hypothesis import strategies as st

    os.environ |= {"A": "/a", "B": "$A/b", "LOOP": "$LOOP/x", "EMPTY": ""}
    good = {"/": "/", ".x": ".x", "${A}": "/a", "$(B)": "/a/b", "$/": "$/", "-\u00e9": "-\u00e9", "$1": "$1"}

    @given(st.lists(st.sampled_from([*good, "${LOOP}", "${EMPTY}", "${UNSET}"]), min_size=1, max_size=5))
    def check(parts):
        value, expandable = "".join(parts), good.keys() >= set(parts)
        normalized = paths.normalize(value)
        assert normalized == ("".join(map(good.get, parts)) if expandable else value)
        assert (paths.is_unexpanded(normalized), paths.normalize(normalized)) == (not expandable, normalized)

    check()
