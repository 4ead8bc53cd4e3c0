# The tools come from the `dev` extra, so their versions are pinned in one place.
repos:
  - repo: local
    hooks:
      - { id: ruff, name: ruff, entry: ruff check --fix, language: system, types: [python] }
      - { id: format, name: ruff format, entry: ruff format, language: system, types: [python] }
      - { id: mypy, name: mypy, entry: mypy, language: system, files: ^src/, pass_filenames: false }
      - { id: imports, name: import-linter, entry: lint-imports, language: system, files: ^src/, pass_filenames: false }
