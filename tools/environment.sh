# Sets $python for a script that has set $tools, and puts this checkout first on its path.
python=${PYTHON:-python}
if [[ -z ${PYTHON:-}${VIRTUAL_ENV:-}${CONDA_PREFIX:-} ]]; then
    if [[ -x $tools/../.venv/bin/python ]]; then
        # `make install` leaves its environment in the checkout. An activated one comes first.
        python=$tools/../.venv/bin/python
    elif ! python -c 'import importlib.util as u; assert u.find_spec("mmseg")' 2>/dev/null; then
        # In the checkout, .python-version redirects pyenv's shim from the user's default Python.
        python=$(cd / && python -c 'import sys; print(sys.executable)')
    fi
fi
export PYTHONPATH="$tools/..${PYTHONPATH:+:$PYTHONPATH}"
