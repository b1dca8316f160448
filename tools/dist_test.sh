#!/usr/bin/env bash
usage="Usage: dist_test.sh CONFIG CHECKPOINT RANKS [ARGUMENTS OF test.py]"
exec bash "$(dirname "$0")/launch.sh" "${3:?$usage}" test.py "$1" "$2" "${@:4}"
