"""Rewrite the tables in docs/reference.md from the settings' declarations. With --check, only compare them."""

import argparse
import sys
from pathlib import Path

from gpuguard import _settings

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
START = "<!-- tools/settings_page.py writes the rest of this page. -->\n"


def default_of(name: str) -> str:
    default = _settings.FIELDS[name].default
    return '"all"' if default == _settings.CACHES else repr(default).replace("'", '"')


def tables() -> str:
    lines = []
    for title, settings in _settings.sections().items():
        lines += ["", f"### {title}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        for setting in settings:
            lines.append(f"| `{setting.name}` | `{default_of(setting.name)}` | {setting.metadata['help']} |")
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    page = PAGE.read_text(encoding="utf-8")
    current = page.partition(START)[0] + START + tables()
    if parser.parse_args().check:
        if page != current:
            sys.exit(f"{PAGE.name} is out of date. Run python tools/settings_page.py.")
    else:
        PAGE.write_text(current, encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
