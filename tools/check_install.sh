#!/usr/bin/env bash
# Installs the last commit as a user would, outside the checkout and with no extras, and runs the demo.
# Usage: tools/check_install.sh wheel|git [PYTHON [DEMO_FLAGS...]]
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"${2:-python3.14}" -m venv venv

package="git+file://$project"
if [[ $1 == wheel ]]; then
    venv/bin/pip wheel --quiet --no-deps "$package"
    package=$(echo ./*.whl)
fi
venv/bin/pip install --quiet "$package"
venv/bin/python -c '
from importlib.util import find_spec
assert not any(map(find_spec, ["torch", "tensorflow"])), "PyTorch or TensorFlow came with it."'
venv/bin/criticr --version
venv/bin/criticr doctor
time venv/bin/criticr demo "${@:3}"
