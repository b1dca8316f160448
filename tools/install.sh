#!/usr/bin/env bash
# Usage: install.sh VENV [dev]
# Installs the checkout into the virtual environment VENV, unless that is up to date.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=${1:?VENV is empty. Set it to the directory of a virtual environment.}
extra=${2:-}
python=$venv/bin/python
stamp=$venv/installed${extra:+-$extra}
# The dev extra has onnxruntime, which has builds up to the version in .python-version only.
dev_version=$(<.python-version)
if [[ $extra ]]; then version=$dev_version; else version=3.14+; fi

if ! tools/find_python.sh "$version" "$python" &>/dev/null; then
    # The dev version has priority, so that `make test` can reuse the environment of `make demo`.
    base_python=$(tools/find_python.sh "$dev_version" 2>/dev/null || tools/find_python.sh "$version")
    if [[ -e $python || -L $python ]]; then
        if [[ $venv != .venv ]]; then
            echo "VENV=$venv does not have Python ${version/+/ or later}." \
                "Remove it, or set VENV to a new directory." >&2
            exit 1
        fi
        backup=.venv-old-$(date +%Y%m%d-%H%M%S)
        mv .venv "$backup"
        echo "Moved .venv to $backup: it does not have Python ${version/+/ or later}." \
            "Delete $backup unless you need its packages."
    fi
    "$base_python" -m venv "$venv"
fi

for file in pyproject.toml requirements.txt setup.py; do
    if [[ $file -nt $stamp ]]; then rm -f "$stamp"; fi
done
if [[ ! -e $stamp ]]; then
    "$python" -m pip install --editable ".[${extra:-vector}]"
    # mmseg requires the OpenCV build that needs libGL. Without libGL, install the headless build.
    if ! "$python" -c "import cv2" 2>/dev/null; then
        "$python" -m pip uninstall --yes opencv-python
        "$python" -m pip install --force-reinstall --no-deps opencv-python-headless
    fi
    touch "$venv/installed" "$stamp"
fi
