#!/usr/bin/env bash
# Check and time gpuvae on this machine's GPU. Usage: benchmarks/gpu.sh [PART]...
#
#   doctor    gpuvae doctor
#   tests     tests/gpu
#   commands  whole commands, cold and warm, against the CPU and nilearn
#   stages    each stage against its peer
#
# By default it runs every part. `commands` includes IXI and painted ABIDE if $SHARED has them.
set -u
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
shared=${SHARED:-../shared}
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT

run_doctor() { "$python" -m gpuvae doctor --device cuda; }

run_tests() { OMP_NUM_THREADS=2 "$python" -m pytest -q --numprocesses 4 tests/gpu; }

run_commands() {
  local cohorts=()
  if [ -d "$shared/data" ]; then
    "$python" "$shared/tools/paint_abide.py" "$work_directory/painted-abide" || return
    cohorts=(--cohort "$shared/data/ixi" age sex --cohort "$work_directory/painted-abide" diagnosis sex age
      --atlas "$shared/data/abide/cc200_atlas.nii.gz")
  fi
  "$python" -m benchmarks.commands "${cohorts[@]}"
}

run_stages() {
  "$python" -m benchmarks --device cuda --scales 1 --python-only \
    --stages train resnet prepare feed encode pca tangent probe
}

"$python" -c "from gpuvae.runtime.backend import select_backend; select_backend('cuda')" || exit 2
[ $# -gt 0 ] || set -- doctor tests commands stages
status=0
for part in "$@"; do
  "run_$part" || status=1
done
exit $status
