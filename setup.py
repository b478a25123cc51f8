"""Hands the metadata in settings.ini to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

root = Path(__file__).parent
parser = ConfigParser()
parser.read_string((root / "settings.ini").read_text(encoding="utf-8"))
settings = parser["DEFAULT"]

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=(root / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    keywords=settings["keywords"].split(),
    author=settings["author"],
    license_expression=settings["license"],
    python_requires=f">={settings['min_python']}",
    install_requires=settings["requirements"].strip().splitlines(),
    extras_require={
        extra: settings[f"{extra}_requirements"].split() for extra in ("dask", "miditok", "onnx", "s3", "dev", "bench")
    },
    entry_points={"console_scripts": settings["console_scripts"].split(), "nbdev": ["fastbunch=fastbunch._modidx:d"]},
    package_dir={"": "lib"},
    packages=find_packages("lib"),
    package_data={settings["lib_name"]: ["py.typed"]},
)
