#!/usr/bin/env bash
# Builds chain-time.cc into PREFIX/bin, against conda-forge's Kaldi in PREFIX. See docs/performance.md.
set -euo pipefail
if [[ $# != 1 || ! -f $1/include/kaldi/chain/chain-training.h ]]; then
  echo "Usage: $0 PREFIX, the folder of an environment that holds Kaldi and its headers" >&2
  exit 1
fi
prefix=$(cd "$1" && pwd)
cuda=()
if grep -q libcudart "$prefix/lib/libkaldi-cudamatrix.so"; then
  cuda=(-DHAVE_CUDA=1 -I"$prefix/targets/x86_64-linux/include" -lcudart)
fi
"${CXX:-g++}" -O2 -std=c++17 -w -DHAVE_CLAPACK -DKALDI_DOUBLEPRECISION=0 -DOPENFST_VER=10804 \
  -I"$prefix/include" -I"$prefix/include/kaldi" "$(dirname "$0")/chain-time.cc" \
  -L"$prefix/lib" -lkaldi-{nnet3,chain,cudamatrix,fstext,util,matrix,base} -lfst ${cuda[@]+"${cuda[@]}"} \
  -Wl,--allow-shlib-undefined,--disable-new-dtags,-rpath,"$prefix/lib" -o "$prefix/bin/chain-time"
