# Puts the commands on PATH: those of the checkout's .venv, if make has created one, before any others.
CHAIN_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
export PATH="$CHAIN_ROOT/.venv/bin:$PATH"
command -v chain-train >/dev/null || { echo "chain-train is not on PATH; run: pip install '$CHAIN_ROOT'" >&2; false; }
