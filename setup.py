"""The checkout is the package `comfy_w6a8`, and setuptools cannot search under a name that no folder has."""

from setuptools import find_packages, setup

setup(
    packages=["comfy_w6a8", *(f"comfy_w6a8.{name}" for name in find_packages(include=["kernels*", "ops*", "nodes*"]))],
    script_name="setup.py",  # which keeps this file out of the package
)
