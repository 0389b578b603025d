#!/usr/bin/env bash
# Adapts an AN4 model to a noisy telephone-band channel with five minutes of speech, and exports it for Vosk.
# It adapts on a degraded copy of the speakers that egs/an4 holds out, and measures on one of the test speakers.
#
# Usage: run.sh [options] [-- CHAIN_TRAIN_OPTIONS]
#   --model DIR          a folder of chain-train, Kaldi or Vosk (default: the model of egs/an4/run.sh)
#   --corpus DIR         a copy of AN4, with etc/ and wav/ (default: the one that egs/an4/run.sh downloaded)
#   --out DIR            where data/, exp/ and vosk-model/ go (default: work/ beside this script)
#   --stage N            start at: 0 data, 1 lang folder and graph, 2 decoding before, 3 fine-tuning,
#                        4 decoding after, 5 export
#   --use-gpu X          yes, no, optional (the default) or wait
#   --srand N            seed of training; the noise is always the same
#   --decode-test false  adapt on half of the held-out speakers and measure on the other half, so that settings
#                        are chosen without the test set

set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
an4=$(dirname "$here")/an4

options="model corpus out stage use-gpu srand decode-test"
model=$an4/work/exp/chain
corpus=$an4/work/an4
out=$here/work
stage=0
use_gpu=optional
srand=0
decode_test=true
. "$here/../utils/common.sh"
parse_options "$@"
[[ $decode_test =~ ^(true|false)$ ]] || fail "--decode-test $decode_test: expected true or false"
[[ -d $model ]] || fail "$model: no such folder; run $an4/run.sh first, or pass --model DIR"
. "$here/path.sh"

data=$out/data
exp=$out/exp

if begin_stage 0 "making a noisy telephone-band copy of unseen speakers"; then
  python3 "$an4/local/prepare_data.py" "$corpus" "$an4/conf/dev_speakers.txt" "$data/clean"
  if $decode_test; then
    python3 "$here/local/degrade.py" "$data/clean/dev" "$data/adapt"
    python3 "$here/local/degrade.py" "$data/clean/test" "$data/eval"
  else
    python3 "$here/local/degrade.py" --half=0 "$data/clean/dev" "$data/adapt"
    python3 "$here/local/degrade.py" --half=1 "$data/clean/dev" "$data/eval"
  fi
fi

# Fine-tuning keeps the model's tree, so one graph serves both models.
if begin_stage 1 "making a lang folder with the model's phone ids, and the decoding graph"; then
  phones=$model/phones.txt
  if [[ -d $model/am ]]; then phones=$model/graph/phones.txt; fi
  chain-prepare-lang --phone-symbol-table="$phones" "$corpus/etc/an4.dic" "$data/lang"
  chain-make-graph "$data/lang" "$data/clean/lm.arpa" "$model" "$exp/graph"
fi

# The given model gets the LM weight and penalty that suit the new audio, so the gain is the network's alone.
if begin_stage 2 "decoding with the given model"; then
  chain-decode --use-gpu="$use_gpu" --write-lattices=false --dev="$data/adapt" \
    "$model" "$exp/graph" "$data/eval" "$exp/decode_before"
fi

if begin_stage 3 "fine-tuning"; then
  chain-train --config="$here/conf/train.conf" --init="$model" --use-gpu="$use_gpu" --srand="$srand" \
    ${train_opts[@]+"${train_opts[@]}"} "$data/adapt" "$data/lang" "$exp/tuned"
fi

if begin_stage 4 "decoding with the fine-tuned model"; then
  chain-decode --use-gpu="$use_gpu" --write-lattices=false \
    "$exp/tuned" "$exp/graph" "$data/eval" "$exp/decode_after"
fi

if begin_stage 5 "exporting for Vosk"; then
  chain-export "$exp/tuned" "$exp/graph" "$out/vosk-model"
fi

for name in before after; do
  if [[ -f $exp/decode_$name/wer ]]; then printf '%-7s %s\n' "$name:" "$(head -n 1 "$exp/decode_$name/wer")"; fi
done
echo "$0: done in $SECONDS s" >&2
