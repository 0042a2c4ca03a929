#!/usr/bin/env bash
# Install gpuvae with uv into a new environment, from a checkout's wheel or from a git URL, and run
# its main commands outside the checkout:  make wheel  or  make wheel SOURCE=git+URL
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
uv=${UV:-uv}
"$uv" venv --python "${PYTHON:->=3.14}" "$work/venv"
source=$1
if [ -d "$source" ]; then
  "$uv" build --quiet --wheel --out-dir "$work" "$source"
  source=$(echo "$work"/gpuvae-*.whl)
fi
"$uv" pip install --quiet --python "$work/venv" --compile-bytecode "$source"
cd "$work"
PATH=$work/venv/bin:$PATH
gpuvae --version
gpuvae demo --out demo
gpuvae run demo/simulated --out run --target age --set split.folds=2
gpuvae predict run/predictor demo/simulated --out predicted
gpuvae deviations demo/simulated --reference "diagnosis == 'control'" --out maps
ls {demo,run,predicted,maps}/report.html
