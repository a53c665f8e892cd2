# This runs on the host, each time before the container starts.
set -eu
cd "$(dirname "$0")"

# The container runs as you, so that it can write the workspace. Compose reads this file.
grep -qs '^EGRESSGATE_USER=' .env || printf '\nEGRESSGATE_USER=%s:%s\n' "$(id -u)" "$(id -g)" >>.env
exec egressgate up
