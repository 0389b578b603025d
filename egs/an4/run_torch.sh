#!/usr/bin/env bash
# AN4 with a plain PyTorch encoder (local/encoder.py), trained from a flat start with chain.torch.ChainLoss.
# The toolkit makes the graphs and decodes its outputs. The data and the held-out speakers are those of run.sh.
#
# Usage: run_torch.sh [options] [-- CHAIN_TRAIN_OPTIONS]
#   --corpus DIR         a copy of AN4, with etc/ and wav/ (WAV or FLAC); without it, AN4 is downloaded
#   --url URL            the .tar.gz file to download (default: from github.com/cmusphinx/an4)
#   --out DIR            where data/ and exp/ go (default: work/ beside this script)
#   --stage N            start at: 0 download, 1 data and lang folders, 2 tree and denominator, 3 training,
#                        4 graph, 5 dev set, 6 test set
#   --use-gpu X          yes, no, optional (the default) or wait, which here means yes
#   --srand N            seed of training
#   --epochs N           passes over the data, each at three speeds (default: 12)
#   --ranks N            above 1, train under torchrun with so many processes
#   --decode-test false  stop after the dev set, so that settings are chosen without the test set

set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

options=epochs
epochs=12
. "$here/local/common.sh"
[[ $epochs =~ ^[1-9][0-9]*$ ]] || fail "--epochs $epochs: expected a whole number above 0"
python3 -c "import importlib.util as u; raise SystemExit(not u.find_spec('torch'))" ||
  fail "PyTorch is not installed; run: pip install '${CHAIN_ROOT}[torch]'"

exp=$out/exp/torch

# decode SET OPTION: the encoder's outputs for data/SET, then their words.
decode() {
  python3 "$here/local/write_scores.py" "$exp" "$data/$1" "$exp/scores_$1.ark"
  chain-decode --scores="ark:$exp/scores_$1.ark" "$2" "$exp" "$exp/graph" "$data/$1" "$exp/decode_$1"
}

prepare

if begin_stage 2 "making the tree and the denominator graph"; then
  chain-train --prepare-only=true --flat-start-only=true --cmvn=speaker --speed-perturb=false --use-gpu=no \
    --srand="$srand" ${train_opts[@]+"${train_opts[@]}"} "$data/train" "$data/lang" "$exp"
fi

if begin_stage 3 "training the encoder"; then
  launch=(python3)
  if ((ranks > 1)); then launch=(torchrun --standalone --local-addr=localhost --nproc-per-node="$ranks"); fi
  "${launch[@]}" "$here/local/train_encoder.py" --use-gpu="$use_gpu" --srand="$srand" --epochs="$epochs" \
    "$data/train" "$data/lang" "$exp"
fi

if begin_stage 4 "making the decoding graph"; then
  chain-make-graph "$data/lang" "$data/lm.arpa" "$exp" "$exp/graph"
fi

if begin_stage 5 "choosing the decoding weights on the dev set"; then
  decode dev --tune=true
fi

if $decode_test && begin_stage 6 "decoding the test set"; then
  decode test --weights="$exp/decode_dev"
fi
echo "$0: done in $SECONDS s" >&2
