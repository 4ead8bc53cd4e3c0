"""Run the tests against the oldest and the newest versions that gpuguard supports.

Needs python3.11 and python3.13 on PATH. Each environment takes 7 GB, and is kept. Other arguments go to pytest.
"""

import argparse
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# Derived from the declared ranges, so that those stay true.
LOWEST = [need.replace(">=", "==") for need in (*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["cuda12x"])]
TOOLS = """expecttest hypothesis ninja numpy<2 nvidia-cuda-nvcc-cu12==12.9.* pillow pytest pytest-xdist
    setuptools""".split()
ENVIRONMENTS = {
    "oldest": ("python3.11", ["-e", ".", *LOWEST, *TOOLS]),
    "newest": ("python3.13", ["--upgrade", "--upgrade-strategy=eager", "-e", ".[test]"]),
}
REPORT = """
import importlib.metadata as m, platform
names = "torch", "cupy-cuda12x", "platformdirs"
print(f"Python {platform.python_version()}", *(f"{name} {m.version(name)}" for name in names), sep=", ")
"""


def passes(folder: Path, base: str, requirements: list[str], for_pytest: list[str]) -> bool:
    python = folder / "bin" / "python"
    commands = [
        [base, "-m", "venv", folder],
        [python, "-m", "pip", "install", "-qq", *requirements],
        [python, "-c", REPORT],
        [python, "-m", "pytest", "-q", "-n", "auto", *for_pytest],
    ]
    return all(subprocess.run(command, cwd=ROOT).returncode == 0 for command in commands)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", choices=ENVIRONMENTS)
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache" / "gpuguard-dev")
    options, for_pytest = parser.parse_known_args()
    chosen = {name: row for name, row in ENVIRONMENTS.items() if options.only in (None, name)}
    if missing := [base for base, _ in chosen.values() if not shutil.which(base)]:
        parser.error(f"put {' and '.join(missing)} on PATH first")
    results = {name: passes(options.folder.absolute() / name, *row, for_pytest) for name, row in chosen.items()}
    print(*(f"{name}: {'passed' if passed else 'FAILED'}" for name, passed in results.items()), sep="\n")
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
