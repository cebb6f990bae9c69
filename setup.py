"""Ships examples/ as `tilebridge.examples`, for the demo. pyproject.toml can do that only by listing every package."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["tilebridge*"]), "tilebridge.examples"],
    package_dir={"tilebridge": "tilebridge", "tilebridge.examples": "examples"},
)
