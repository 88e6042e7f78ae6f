#!/usr/bin/env bash
# Installs the servers that the storage tests start: MariaDB and Redis from Debian, MinIO from conda-forge.
# What is already there is left alone, and nothing is left running.
set -euo pipefail

minio_prefix="${XDG_CACHE_HOME:-$HOME/.cache}/rsqldb/minio"
export PATH="$PATH:/usr/sbin:$minio_prefix/bin"

# Unlike mariadb-server and redis-server, these packages hold the programs without a system service.
packages=()
command -v mariadbd >/dev/null || packages+=(mariadb-server-core)
command -v redis-server >/dev/null || command -v redis-check-rdb >/dev/null || packages+=(redis-tools)
if ((${#packages[@]})); then
    as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${packages[@]}"
fi

if ! command -v minio >/dev/null; then
    micromamba create --yes --quiet --prefix "$minio_prefix" --override-channels --channel conda-forge minio-server
fi
