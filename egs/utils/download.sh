#!/usr/bin/env bash
# Usage: download.sh URL PATH [DEPTH]
# Saves a file as PATH, which appears only when it is complete. With DEPTH, the file is a .tar.gz, and what lies
# that many folders deep in it becomes the folder PATH.

set -euo pipefail
url=$1
path=$2
depth=${3:-}

mkdir -p "$(dirname "$path")"
partial=$(mktemp -d "$path.XXXXXX")
trap 'rm -rf "$partial"' EXIT
save() {
  if [[ $depth ]]; then
    mkdir "$partial/it" && tar -xzf - --strip-components="$depth" -C "$partial/it"
  else
    cat > "$partial/it"
  fi
}
if ! curl --fail --silent --show-error --location "$url" | save; then
  echo "$0: could not download $url; fetch it another way, and see --corpus in the recipe's --help" >&2
  exit 1
fi
mv "$partial/it" "$path"
