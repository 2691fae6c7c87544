"""Builds the wheel, and installs it away from the source."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = ("conf", "engine", "flows", "kernels")


def install_wheel(folder):
    """Returns the command, in an environment that has no other copy of Branchwise."""
    source, environment, pip = folder / "source", folder / "environment", [sys.executable, "-m", "pip", "-q"]
    for name in (*FOLDERS, "src"):  # setuptools builds in place
        shutil.copytree(ROOT / name, source / name, True, shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = [path for name in FOLDERS for path in (source / name).rglob("*") if path.is_file()]
    wanted = {f"branchwise/{file.relative_to(source)}" for file in files}
    subprocess.run([*pip, "wheel", "--no-deps", "-w", folder, source], check=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted | {"branchwise/py.typed"}
    shutil.rmtree(source)

    venv.create(environment, symlinks=True)
    python, (packages,) = environment / "bin/python", environment.glob("lib/*/site-packages")
    subprocess.run([*pip, "--python", python, "install", "--no-deps", wheel], check=True)
    # The dependencies are borrowed by their path, which leaves out the editable install's own .pth file.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    found = subprocess.check_output([python, "-I", "-c", "import branchwise; print(*branchwise.__path__)"], text=True)
    assert found.strip() == str(packages / "branchwise")
    return environment / "bin/branchwise"
