#!/usr/bin/env bash
# Runs the Windows Python that set_up.sh put in the given folder, with the remaining arguments.
set -euo pipefail
tools=$(realpath "$1")
shift
wine=$tools/wine/usr/lib/wine

export WINEPREFIX=$tools/prefix WINEDEBUG=-all WINESERVER=$wine/wineserver
export WINEDLLOVERRIDES='mscoree=;mshtml=;winemenubuilder.exe='  # or Wine would download Mono and Gecko
export WINEPATH="Z:$tools/python;Z:$tools/python/Library/bin"
export LD_LIBRARY_PATH=$tools/wine/usr/lib/x86_64-linux-gnu
unset DISPLAY

trap '"$WINESERVER" --wait' EXIT
# Python for Windows does not start on a standard stream that is a Unix file or socket, so all are pipes.
true | "$wine/wine64" "$tools/python/python.exe" "$@" 2>&1 | cat
