#!/usr/bin/env bash
# Installs the package into an environment of its own and runs the tests. Arguments go to pytest.
#   VENV        where the environment lives (default .venv-test)
#   TENSORFLOW  a release to test against, such as 2.16 (default: the newest)
set -euo pipefail
cd "$(dirname "$0")"
venv=${VENV:-.venv-test${TENSORFLOW:-}}
[ -x "$venv/bin/python" ] || python3 -m venv "$venv"
"$venv/bin/python" -m pip install --quiet -e ".[test]" ${TENSORFLOW:+"tensorflow==$TENSORFLOW.*"}
# KerasHub needs an older Keras than the other tests use, so both go in a folder of their own.
if [ ! -d "$venv/llm" ] && "$venv/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  "$venv/bin/python" -m pip install --quiet --no-deps --target "$venv/llm" \
    "keras==3.15.*" "keras-hub==0.32.*" sentencepiece
fi
exec "$venv/bin/python" -m pytest -n 2 --dist worksteal "$@"
