# What the recipes share. Source this file from a run.sh that has set a variable for each of its options.

fail() {
  echo "$0: $*" >&2
  exit 1
}

# Sets the variable some_name, which must be listed in $options, from --some-name VALUE or --some-name=VALUE.
# Whatever follows a lone -- goes into the array train_opts. --help prints the recipe's opening comment.
parse_options() {
  train_opts=()
  local name
  while (($#)); do
    case $1 in
      -h | --help) sed -n '2,/^$/s/^# \{0,1\}//p' "$0"; exit 0 ;;
      --) shift; train_opts=("$@"); break ;;
      --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
    esac
    name=${1#--}
    [[ $1 == --* && " $options " == *" $name "* ]] ||
      fail "$1 is not an option of this recipe (see --help); options for chain-train go after a lone --"
    (($# > 1)) || fail "$1 needs a value"
    printf -v "${name//-/_}" %s "$2"
    shift 2
  done
  [[ $stage =~ ^[0-9]$ ]] || fail "--stage $stage: expected the number of a stage (see --help)"
  [[ $use_gpu =~ ^(yes|no|optional|wait)$ ]] || fail "--use-gpu $use_gpu: expected yes, no, optional or wait"
}

# Succeeds, and announces the stage, unless --stage skips it.
begin_stage() {
  ((stage <= $1)) && echo "$0: stage $1 at ${SECONDS} s: $2" >&2
}
