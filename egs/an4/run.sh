#!/usr/bin/env bash
# From audio to word error rate on CMU's AN4: 42 minutes of spelled names, addresses and numbers.
# Some training speakers are held out, and the LM weight and insertion penalty are chosen on them.
#
# Usage: run.sh [options] [-- CHAIN_TRAIN_OPTIONS]
#   --corpus DIR         a copy of AN4, with etc/ and wav/ (WAV or FLAC); without it, AN4 is downloaded
#   --url URL            the .tar.gz file to download (default: from github.com/cmusphinx/an4)
#   --out DIR            where data/ and exp/ go (default: work/ beside this script)
#   --stage N            start at: 0 download, 1 data and lang folders, 2 training, 3 graph, 4 dev set, 5 test set
#   --use-gpu X          yes, no, optional (the default) or wait
#   --srand N            seed of training
#   --ranks N            train on N ranks, with mpirun
#   --decode-test false  stop after the dev set, so that settings are chosen without the test set

set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

options=
. "$here/local/common.sh"
exp=$out/exp/chain

prepare

if begin_stage 2 "training"; then
  launch=(chain-train)
  if ((ranks > 1)); then launch=(mpirun -n "$ranks" --bind-to none chain-train); fi
  "${launch[@]}" --use-gpu="$use_gpu" --srand="$srand" \
    ${train_opts[@]+"${train_opts[@]}"} "$data/train" "$data/lang" "$exp"
fi

if begin_stage 3 "making the decoding graph"; then
  chain-make-graph "$data/lang" "$data/lm.arpa" "$exp" "$exp/graph"
fi

if begin_stage 4 "choosing the decoding weights on the dev set"; then
  chain-decode --use-gpu="$use_gpu" --tune=true "$exp" "$exp/graph" "$data/dev" "$exp/decode_dev"
fi

if $decode_test && begin_stage 5 "decoding the test set"; then
  chain-decode --use-gpu="$use_gpu" --weights="$exp/decode_dev" \
    "$exp" "$exp/graph" "$data/test" "$exp/decode_test"
fi
echo "$0: done in $SECONDS s" >&2
