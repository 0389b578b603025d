#!/usr/bin/env bash
# From audio to word error rate on Mini LibriSpeech: five hours of read English, and 200,000 words.
# The decoding weights are chosen on speakers of dev-clean who are not in the test set, dev-clean-2.
#
# Usage: run.sh [options] [-- CHAIN_TRAIN_OPTIONS]
#   --corpus DIR         holds train-clean-5, dev-clean-2, and dev-clean or tune; without it, they are downloaded
#   --lexicon FILE       without it, LibriSpeech's is downloaded
#   --lm FILE            the ARPA model of the graph; without it, LibriSpeech's smallest trigram is downloaded
#   --rescore FILE       a larger ARPA model, with which the test set is decoded as well
#   --url URL            the mirror of OpenSLR's resources (default: https://www.openslr.org/resources)
#   --out DIR            where data/ and exp/ go (default: work/ beside this script)
#   --stage N            start at: 0 download, 1 data and lang folders, 2 training and graph, 3 tuning, 4 test set
#   --use-gpu X          yes, no, optional (the default) or wait
#   --srand N            seed of training
#   --decode-test false  stop after tuning, so that settings are chosen without the test set

set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

options="corpus lexicon lm rescore url out stage use-gpu srand decode-test"
corpus=
lexicon=
lm=
rescore=
url=https://www.openslr.org/resources
out=$here/work
stage=0
use_gpu=optional
srand=0
decode_test=true
. "$here/../utils/common.sh"
parse_options "$@"
[[ $decode_test =~ ^(true|false)$ ]] || fail "--decode-test $decode_test: expected true or false"
. "$here/path.sh"

data=$out/data
exp=$out/exp/chain

fetch() {
  if [[ ! -e $out/download/$2 ]] && begin_stage 0 "downloading $url/$1"; then
    "$here/../utils/download.sh" "$url/$1" "$out/download/$2" "${3:-}"
  fi
}

if [[ -z $corpus ]]; then
  corpus=$out/download
  for part in 31/train-clean-5 31/dev-clean-2 12/dev-clean; do fetch "$part.tar.gz" "${part#*/}" 2; done
fi
if [[ -z $lexicon ]]; then
  fetch 11/librispeech-lexicon.txt lexicon.txt
  lexicon=$out/download/lexicon.txt
fi
if [[ -z $lm ]]; then
  fetch 11/3-gram.pruned.3e-7.arpa.gz lm.arpa.gz
  lm=$out/download/lm.arpa.gz
fi

if begin_stage 1 "making the data and lang folders"; then
  python3 "$here/local/prepare_data.py" "$corpus" "$data"
  chain-prepare-lang "$lexicon" "$data/lang"
fi

if begin_stage 2 "training, and making the decoding graph"; then
  chain-train --use-gpu="$use_gpu" --srand="$srand" ${train_opts[@]+"${train_opts[@]}"} \
    "$data/train" "$data/lang" "$exp" &
  training=$!
  trap 'kill $training 2>/dev/null' EXIT
  # The graph needs only the tree and the lexicon's probabilities, which are written before normalization.fst.
  while [[ ! -e $exp/normalization.fst ]] && kill -0 $training 2>/dev/null; do sleep 1; done
  if [[ -e $exp/normalization.fst ]]; then chain-make-graph "$data/lang" "$lm" "$exp" "$exp/graph"; fi
  wait $training
  trap - EXIT
fi

decode() {
  chain-decode --use-gpu="$use_gpu" --write-lattices=false "${@:3}" "$exp" "$exp/graph" "$data/$1" "$exp/$2"
}

if begin_stage 3 "choosing the decoding weights"; then
  decode tune decode_tune --tune=true
  if [[ $rescore ]]; then decode tune rescore_tune --tune=true --rescore="$rescore"; fi
fi

if $decode_test && begin_stage 4 "decoding the test set"; then
  decode test decode_test --weights="$exp/decode_tune"
  if [[ $rescore ]]; then decode test rescore_test --weights="$exp/rescore_tune" --rescore="$rescore"; fi
fi
echo "$0: done in $SECONDS s" >&2
