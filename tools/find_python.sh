#!/usr/bin/env bash
# Usage: find_python.sh VERSION [CANDIDATE...]
# Prints the path of the first Python of VERSION, which is exact (3.14) or a minimum (3.14+).
# The default candidates are $PYTHON if it is set, and otherwise those of PATH, pyenv and uv.
set -uo pipefail

version=${1%+}
probe='
import ensurepip, sys
actual, expected = sys.version_info[:2], tuple(map(int, sys.argv[1].rstrip("+").split(".")))
if actual == expected or (actual > expected and sys.argv[1].endswith("+")):
    print(sys._base_executable)'

list_candidates() {
    type -ap "python$version" python3 python
    compgen -c python3. | grep -E '^python3\.(1[4-9]|[2-9][0-9])$' | sort -u
    printf '%s\n' "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.{1[4-9],[2-9][0-9]}*/bin/python3
    uv python find --system "$version"
} 2>/dev/null

if (($# > 1)); then
    candidates=$(printf '%s\n' "${@:2}")
else
    candidates=${PYTHON:-$(list_candidates)}
fi
while IFS= read -r candidate; do
    # In the checkout, .python-version redirects pyenv's shims, or makes them fail.
    for directory in . /; do
        path=$(cd "$directory" && "$candidate" -c "$probe" "$1" 2>/dev/null </dev/null)
        if [[ -n $path ]]; then
            echo "$path"
            exit
        fi
    done
done <<<"$candidates"

echo "Python ${1/+/ or later} with venv was not found${PYTHON:+ at PYTHON=$PYTHON}." \
    "Run 'pyenv install $version' or 'uv python install $version', or get it from python.org;" \
    "PYTHON=/path/to/python selects one." >&2
exit 1
