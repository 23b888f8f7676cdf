"""The packages that a bare GPU machine lacks: gathering their wheels, and using them with no pip."""

import re
import subprocess
import sys
import zipfile
from importlib import metadata

from experiments.gpu_check.runner import ROOT
from tests.gpu_check.stages import PACK

WHEELS = PACK / "wheels"
TRAVELLING = "gguf hydra-core omegaconf antlr4-python3-runtime fastapi starlette pydantic uvicorn".split()
UNPUBLISHED = "antlr4-python3-runtime"  # it has no wheel, so one is built
STAYING = {"numpy"}  # which any machine with torch has
PYTHONS = {"3.12", f"{sys.version_info.major}.{sys.version_info.minor}"}
PLATFORMS = "manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64"


def with_dependencies(names):
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found | STAYING:
            found.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return sorted(found)


def gather_wheels():
    """Of the versions that are installed here."""

    def pip(*arguments):
        subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True, cwd=ROOT)

    pinned = {name: f"{name}=={metadata.version(name)}" for name in with_dependencies(TRAVELLING)}
    pip("wheel", "--no-deps", "--use-pep517", "--wheel-dir", WHEELS, pinned.pop(UNPUBLISHED))
    for python in PYTHONS:
        machine = f"--python-version={python}", *(f"--platform={platform}" for platform in PLATFORMS)
        pip("download", "--no-deps", "--only-binary=:all:", *machine, "--dest", WHEELS, *pinned.values())


def installed(name):
    return next((found.version for found in metadata.distributions(name=name)), None)


def unpack_wheels(site):
    """Returns the folders for the import path. A machine that lacks nothing keeps its own versions."""
    if all(map(installed, TRAVELLING)):
        return []
    for wheel in sorted(WHEELS.glob("*.whl")):
        name, version, *_ = wheel.name.split("-")
        python = re.search(r"-cp3(\d+)-cp", wheel.name)
        if installed(name) != version and (not python or int(python[1]) == sys.version_info.minor):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
    return [site]
