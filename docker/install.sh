#!/bin/sh
# install.sh FOLDER [PIP OPTIONS FOR TORCH]: installs Branchwise into a new environment.
set -eu
source=$(cd "$(dirname "$0")/.." && pwd)
folder=$1
shift

# setuptools builds in place, and an image's source is read-only.
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
(cd "$source" && cp -R pyproject.toml README.md LICENSE src conf engine flows kernels "$copy")

python3 -m venv "$folder"
pip_install() {
    "$folder/bin/python" -m pip install --quiet --no-cache-dir --constraint "$source/constraints.txt" "$@"
}
pip_install --no-deps torch "$@" # first and alone, so that no other package chooses its build
pip_install "${copy}[train,hub,postgres,ray,bus]"
install "$source/docker/deploy.sh" "$folder/bin/branchwise-deploy-and-wait"
install "$source/docker/probe.sh" "$folder/bin/branchwise-probe"
