#!/bin/sh
# Run the program of this file's name from the environment GPUVAE_VENV, as any uid, in a read-only
# image. The Dockerfile installs it as gpuvae-bids, gpuvae and torchrun.
set -eu

# Apptainer passes on the host's variables, which may name other libraries or unmounted paths.
unset PYTHONHOME PYTHONPATH
[ -w "${TMPDIR:-}" ] || export TMPDIR=/tmp

# Triton, CuPy, CUDA and Matplotlib cache under HOME, and torch.compile under TMPDIR.
if [ ! -w "${HOME:-}" ]; then
  HOME=$(mktemp -d)
  export HOME
  unset XDG_CACHE_HOME XDG_CONFIG_HOME
fi

exec "$GPUVAE_VENV/bin/${0##*/}" "$@"
