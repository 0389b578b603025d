#!/usr/bin/env bash
# Synthesises connected words in several voices, trains a chain model and decodes voices that it has not heard.
#
# Usage: run.sh [options] [-- CHAIN_TRAIN_OPTIONS]
#   --out DIR      where data/ and exp/ go (default: work/ beside this script)
#   --stage N      start at: 0 synthesis, 1 lang folder, 2 training, 3 graph, 4 decoding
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

data=$out/data
exp=$out/exp/chain

if begin_stage 0 "synthesising speech"; then
  python3 "$here/local/make_corpus.py" "$here/conf/lexicon.txt" "$data"
fi

if begin_stage 1 "making the lang folder"; then
  chain-prepare-lang "$here/conf/lexicon.txt" "$data/lang"
fi

if begin_stage 2 "training"; then
  chain-train --config="$here/conf/train.conf" --use-gpu="$use_gpu" --srand="$srand" \
    ${train_opts[@]+"${train_opts[@]}"} "$data/train" "$data/lang" "$exp"
fi

if begin_stage 3 "making the decoding graph"; then
  chain-make-graph "$data/lang" "$data/lm.arpa" "$exp" "$exp/graph"
fi

if begin_stage 4 "decoding unseen voices"; then
  chain-decode --use-gpu="$use_gpu" --write-lattices=false "$exp" "$exp/graph" "$data/test" "$exp/decode_test"
fi
echo "$0: done in $SECONDS s" >&2
