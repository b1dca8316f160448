#!/usr/bin/env bash
usage="Usage: dist_train.sh CONFIG RANKS [ARGUMENTS OF train.py]"
exec bash "$(dirname "$0")/launch.sh" "${2:?$usage}" train.py "$1" "${@:3}"
