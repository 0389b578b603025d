#!/usr/bin/env bash
# Usage: download.sh URL DIR
# Unpacks a .tar.gz file's one top-level folder as DIR, which appears only when it is complete.

set -euo pipefail
url=$1
dir=$2

mkdir -p "$(dirname "$dir")"
partial=$(mktemp -d "$dir.XXXXXX")
trap 'rm -rf "$partial"' EXIT
if ! curl --fail --silent --show-error --location "$url" | tar -xzf - --strip-components=1 -C "$partial"; then
  echo "$0: could not download $url; fetch AN4 another way and pass --corpus DIR" >&2
  exit 1
fi
mv "$partial" "$dir"
