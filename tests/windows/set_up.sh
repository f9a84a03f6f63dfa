#!/usr/bin/env bash
# set_up.sh PYTHON FOLDER puts Wine, a Windows Python and its packages in FOLDER.
# Needs Debian's apt and micromamba, not root.
set -euo pipefail
python=$(realpath --no-symlinks "$(command -v "$1")")
rm -rf "$2"
mkdir -p "$2/debs"
cd "$2"

# Wine and its zlib always, and of their dependencies those that this machine lacks.
packages=(wine64 libwine libz-mingw-w64)
missing=$(apt-get install --simulate --no-install-recommends "${packages[@]}" | awk '$1 == "Inst" { print $2 }')
(cd debs && apt-get download -qq "${packages[@]}" $missing)
for deb in debs/*.deb; do dpkg -x "$deb" wine; done
rm -r debs
mv wine/usr/lib/wine/wineserver{64,}  # in place of Debian's wrapper, which looks in /usr
install -D -t prefix/drive_c/windows/system32 wine/usr/x86_64-w64-mingw32/lib/zlib1.dll

micromamba create -y -q --platform win-64 -p "$PWD/python" -c conda-forge python=3.11

# Newer builds of NumPy, pyarrow and jiter call Windows functions that Debian 12's Wine lacks.
"$python" -m pip install -q --no-warn-conflicts --platform win_amd64 --python-version 3.11 --only-binary=:all: \
  --target python/Lib/site-packages \
  numpy==1.26.4 'pyarrow<20' jiter==0.1.0 cloudpickle colorama psutil pytest pytest-timeout rich tzdata xxhash
