"""Ships ``configs/`` inside the wheel, so that the configs exist only once in the repository."""

from setuptools import find_namespace_packages, find_packages, setup

configs = find_namespace_packages("configs", exclude=["*__pycache__"])
setup(
    packages=[
        *find_packages(include=["mmseg_diff*"]),
        *(f"mmseg_diff.configs.{name}" for name in configs),
    ],
    package_dir={"mmseg_diff": "mmseg_diff", "mmseg_diff.configs": "configs"},
    package_data={"mmseg_diff.report": ["*.html"]},
)
