#!/bin/sh
# Submits a search of model.py as a Ray job. See docs/reference/ray.md.
#
#   RAY_AUTH_MODE=token RAY_AUTH_TOKEN=... submit.sh http://HEAD:8265 OUT [SEARCH OPTION...]
#
# OUT is a URI, or an absolute path that outlives the job. The packages of this checkout are
# shipped with the job, so the nodes need only shardtune's dependencies.
set -eu
[ $# -ge 2 ] || { sed -n '2,7s/^# \{0,1\}//p' "$0" >&2; exit 2; }
dashboard=$1 out=$2
shift 2
cd "$(dirname "$0")"
packages='"../../opgraph", "../../passes", "../../runtime", "../../shardtune", "../../strategy"'
exec ray job submit --address "$dashboard" --working-dir . \
  --runtime-env-json "{\"py_modules\": [$packages]}" \
  -- python -m shardtune search model.py:build --devices 2 --out "$out" "$@"
