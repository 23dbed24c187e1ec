"""Prints the oldest versions that pyproject.toml allows, as requirements for pip.

The arguments name extras, or "product" for what is always installed.
"""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
groups = {"product": project["dependencies"], **project["optional-dependencies"]}
for group in sys.argv[1:]:
    for requirement in groups[group]:
        name, bound = requirement.split(">=")  # One that has no lower bound is an error.
        print(f"{name}=={bound}")
