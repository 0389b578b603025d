# The options and first stages that run.sh and run_torch.sh share. $options names any further options.

options="corpus url out stage use-gpu srand ranks decode-test $options"
corpus=
url=https://github.com/cmusphinx/an4/archive/b567d13.tar.gz
out=$here/work
stage=0
use_gpu=optional
srand=0
ranks=1
decode_test=true
. "$here/../utils/common.sh"
parse_options "$@"
[[ $decode_test =~ ^(true|false)$ ]] || fail "--decode-test $decode_test: expected true or false"
[[ $ranks =~ ^[1-9][0-9]*$ ]] || fail "--ranks $ranks: expected a whole number above 0"
. "$here/path.sh"

data=$out/data

prepare() {
  if [[ -z $corpus ]]; then
    corpus=$out/an4
    if [[ ! -d $corpus ]] && begin_stage 0 "downloading $url"; then
      "$here/../utils/download.sh" "$url" "$corpus" 1
    fi
  fi
  if begin_stage 1 "making the data and lang folders"; then
    python3 "$here/local/prepare_data.py" "$corpus" "$here/conf/dev_speakers.txt" "$data"
    chain-prepare-lang "$corpus/etc/an4.dic" "$data/lang"
  fi
}
