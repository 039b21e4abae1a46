#!/usr/bin/env bash
# From URLs to a score on real photos, with no web host involved: Flickr8k is served on loopback and
# listed as CC3M is (no header, caption first).
#
#     bash pipelines/01-flickr8k-as-cc3m.sh FLICKR8K_FOLDER
#
# The folder holds Flickr8k.token.txt and Flicker8k_Dataset/. IMAGES, IMAGE_SIZE and STEPS make the run
# smaller or larger. Hardware, time and result: see "From URLs to a score" in docs/benchmarks.md.
set -euo pipefail
[[ -z ${SMALL:-} ]] || : "${IMAGES:=80}" "${IMAGE_SIZE:=64}" "${STEPS:=20}"

data=${1:?Name the folder that holds Flickr8k.token.txt and Flicker8k_Dataset/.}
port=${PORT:-8753} # part of every URL, so a run resumes only on the same one
list=${VLTK_HOME:-vltk-out}/flickr8k-as-cc3m.tsv

mkdir -p "$(dirname "$list")"
awk -F '\t' -v base="http://127.0.0.1:$port/" '{ sub(/#[0-9]+$/, "", $1); sub(/\r$/, "", $2); print $2 "\t" base $1 }' \
    "$data/Flickr8k.token.txt" >"$list"

python3 -m http.server "$port" --bind 127.0.0.1 --directory "$data/Flicker8k_Dataset" >/dev/null 2>&1 &
server=$!
trap 'kill "$server" 2>/dev/null || true' EXIT
sleep 1
kill -0 "$server" 2>/dev/null || { echo "Port $port is taken: choose another with PORT=." >&2; exit 1; }

no_proxy=127.0.0.1 vltk fetch cc3m --from "$list" --allow-private ${IMAGES:+--limit "$IMAGES"} |
    vltk extract --features region --image-size "${IMAGE_SIZE:-224}" ${SMALL:+--regions 6} |
    vltk pretrain --arch lxmert --size tiny --steps "${STEPS:-400}" ${SMALL:+--batch-size 32} |
    vltk eval
