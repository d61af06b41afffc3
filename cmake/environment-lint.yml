# Formatters and linters. clang is here for the headers that clang-tidy needs.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-tools=22.1
  - clang=22.1
  - python=3.12
  - ruff
  - mypy
  - shellcheck
