#!/usr/bin/env bash
# Synthesises connected words in several voices, builds a model for Vosk and tests it on other voices.
#
# Usage: run.sh [options] [-- CHAIN_TRAIN_OPTIONS]
#   --out DIR      where the recordings and build/ go (default: work/ beside this script)
#   --stage N      start at: 0 synthesis, 1 chain-build, which goes on where it was
#   --use-gpu X    yes, no, optional (the default) or wait
#   --srand N      seed of training; the corpus is always the same

set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

options="out stage use-gpu srand"
out=$here/work
stage=0
use_gpu=optional
srand=0
. "$here/../utils/common.sh"
parse_options "$@"
. "$here/path.sh"

if begin_stage 0 "synthesising speech"; then
  python3 "$here/local/make_corpus.py" "$here/conf/lexicon.txt" "$out/wav"
fi

if begin_stage 1 "building the model"; then
  chain-build --config="$here/conf/build.conf" --lexicon="$here/conf/lexicon.txt" --use-gpu="$use_gpu" \
    --srand="$srand" ${train_opts[@]+"${train_opts[@]}"} "$out/wav" "$out/build"
  for name in data exp; do  # where the other recipes have them
    [[ -e $out/$name ]] || ln -s "build/$name" "$out/$name"
  done
fi
echo "$0: done in $SECONDS s" >&2
