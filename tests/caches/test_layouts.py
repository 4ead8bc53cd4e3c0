"""Only a file with its cache's own layout is called damaged, and what is said of it is safe to print and to paste."""

import json
import os
import sys
from pathlib import Path

import pytest
from helpers import needs, run
from sites import OPTIONAL

from gpuguard._caches import damage, damaged_entry
from gpuguard._caches.repair import CachesGuard

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"), needs("torch", "cupy")]

VARIABLES = [cache.variable for cache in CachesGuard().caches if cache.variable]
SHA1, SHA256, TRITON_KEY, INDUCTOR_KEY = "a1" * 20, "b2" * 32, "C3" * 26, "c" + "d4e" * 17
TORCHS_NINJA = "ninja_required_version = 1.3\ncxx = c++\n"
#: Each of these fails the test of the cache file that it resembles.
USERS_FILES = f"""
    scans/room.ptx room.ptx corpus/train.so env/lib/libncurses.so model.pyd kernel.cubin {SHA1[:8]}.cubin .dvc/tmp/lock
    lock cmake/lock cmake/cmake.so torch/kernels/notes.txt my_arch_and_nvrtc_notes.md jitify_notes.json
    digamma_arch9.0_nvrtc13.0_sass_1_tmp_77
    run.best_config ab/run.best_config runs/sweep.autotune.json data.nbc atlas.nbi wp_posts.meta wp_site/wp_site.meta
    {SHA256}/config.json {SHA256}/libblob.so {"x" * 43}/libmine.so {TRITON_KEY}/edited.ptx
    copy/__grp__k.json copy/k.cubin backup/{TRITON_KEY}/__grp__k.json backup/{TRITON_KEY}/k.cubin
    torch_compile_cache/notes/train.so .cache/flashinfer/mine/libmine.so
""".split()
CACHE_FILES = {
    "torch_kernels": [f"digamma_vectorized4_arch9.0_nvrtc13.0_sass_9000_{SHA1}"],
    "triton": [f"{TRITON_KEY}/k.cubin", f"{TRITON_KEY}/k.autotune.json", f"{SHA256}/cuda_utils.so"],
    "inductor": [f"d4/{INDUCTOR_KEY}.main.so", f"d4/{SHA256}.best_config", f"triton/0/{TRITON_KEY}/k.ptx"],
    "vllm": [f"torch_compile_cache/0a1b/rank_0_0/triton_cache/{TRITON_KEY}/k.json"],
    "torch_extensions": ["answer/answer_v1.so", "answer/lock"],
    "cupy": [
        f"jitify_unknown_200200_12030_2_{SHA1}.json",
        f"cupy_callback_{SHA1[:32]}.cpython-311.so",
    ],
    "numba": ["src_0a1b/jitted.double-2.py311.nbi", "src_0a1b/jitted.double-2.py311.1.nbc"],
    "warp": ["1.20.1/wp_sim_0340cd1/wp_sim_0340cd1.meta", "1.20.1/wp_sim_0340cd1/wp_sim_0340cd1.sm90a.cubin"],
    "tilelang": [f"0.1.16/linux-x86_64/kernels/{SHA256}/executable.so"],
    "flashinfer": [".cache/flashinfer/0.7.8/90a/cached_ops/norm/norm.so"],
}


def write(path, text="not whole"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def doctor(site, *options):
    """Its output, without the seconds that torch takes to import."""
    write(site.folder / "packages" / "torch" / "__init__.py", "raise ImportError")
    site.env["PYTHONPATH"] = site.folder / "packages"
    return site.run("-m", "gpuguard", "doctor", *options, status=1).stdout


def damaged_entries(site):
    return {name: cache["damaged"] for name, cache in json.loads(doctor(site, "--json"))["caches"].items()}


def test_in_a_folder_that_all_caches_share_with_the_user_each_names_only_its_own_files(site):
    site.add_packages(*OPTIONAL)
    scratch = site.make("scratch")
    site.env |= dict.fromkeys(VARIABLES, scratch)
    users = [write(scratch / name) for name in USERS_FILES]
    users.append(write(scratch / "cmake" / "build.ninja", "# CMAKE generated file: DO NOT EDIT!"))
    write(scratch / "answer" / "build.ninja", TORCHS_NINJA)
    for names in CACHE_FILES.values():
        for name in names:
            file = write(scratch / name)
            if file.stem == "k":
                write(file.with_name("__grp__k.json"), "{}")

    entries = damaged_entries(site)
    named = {name: {entry["path"] for entry in damaged} for name, damaged in entries.items() if damaged}
    assert named == {cache: {str(scratch / name) for name in names} for cache, names in CACHE_FILES.items()}
    run("bash", "-ec", "\n".join(entry["command"] for damaged in entries.values() for entry in damaged))
    assert [file for file in users if not file.exists()] == []
    assert not any(damaged_entries(site).values())


@pytest.mark.parametrize(("version", "blocks"), [("2.13.0", True), ("2.14.0", False)])
def test_a_leftover_lock_is_named_only_where_it_blocks_the_next_build(site, version, blocks):
    site.env["TORCH_EXTENSIONS_DIR"] = site.work
    write(site.folder / "packages" / "torch" / "version.py", f"__version__ = '{version}'")
    write(site.work / "answer" / "build.ninja", TORCHS_NINJA)
    lock = write(site.work / "answer" / "lock", "")
    assert [entry["path"] for entry in damaged_entries(site)["torch_extensions"]] == [str(lock)] * blocks


def test_an_error_that_names_a_file_of_the_users_gets_no_note(site):
    os.environ |= dict.fromkeys(VARIABLES, str(site.work))
    libraries = " ".join(fragment for cache in CachesGuard().caches for fragment in cache.fragments)
    symptoms = "file too short, JSONDecodeError, EOFError, kernel image is invalid"
    files = [write(site.work / name) for name in USERS_FILES]
    assert [file for file in files if damaged_entry.note(RuntimeError(f"{libraries} {file}: {symptoms}"))] == []
    entry = write(site.work / TRITON_KEY / "cuda_utils.so")
    assert f"rm -- {entry}\n" in damaged_entry.note(RuntimeError(f"{libraries} {entry}: {symptoms}"))


@pytest.mark.parametrize("name", ["a\nproblem: forged \x1b[2J \udcff '$(b)\\", "/".join(["long" * 50] * 8)], ids=len)
def test_a_path_is_one_printable_and_bounded_piece_of_each_message(site, name):
    folder = site.make(name)
    write(folder / TRITON_KEY / "k.autotune.json")
    site.env |= {"TRITON_CACHE_DIR": folder, "CUPY_CACHE_DIR": write(folder / "file"), "GPUGUARD_CACHE_DIR": folder}
    site.env |= {"TORCH_EXTENSIONS_DIR": f"$UNSET/{name}", "TRITON_HOME": f"$UNSET/{name}", "CC": name}
    site.install(before="import logging; logging.basicConfig(level='INFO')")
    os.environ["TRITON_CACHE_DIR"] = str(folder)
    note = damaged_entry.note(RuntimeError("triton/runtime/autotuner.py JSONDecodeError"))
    assert len(note.split("\n")) == 4

    for text in (site.stderr, doctor(site), note):
        assert name[-3:] in text
        for line in text.split("\n"):
            assert line.isprintable() and len(line) < 1000
            assert not line.startswith("problem: forged")
    command = note.split("\n")[2].removeprefix("  remove   ")
    assert command == damage.BY_HAND


@needs("hypothesis")
def test_the_shell_reads_back_the_very_path():
    from hypothesis import given, settings
    from hypothesis import strategies as st

    rule = damage.Rule("", damage.LIBRARY)

    @settings(max_examples=40)
    @given(st.text("a7f '\"\\$`!*;\n\x1b\u202e\u00e9", min_size=1) | st.binary(min_size=1).map(os.fsdecode))
    def check(name):
        file = Path("/missing", "x" + name.replace("\0", "0"))
        command = rule.removal_command(file)
        if str(file).isprintable():
            assert run("bash", "-c", "printf %s" + command.removeprefix("rm --")).stdout == str(file)
        else:
            assert command is None

    check()
