#!/bin/sh
# Install the real servers that `pytest -m servers` starts, into ./.servers. Safe to run again.
set -eu
cd "$(dirname "$0")/.."

install() { # folder, package
    [ -e ".servers/$1/.installed" ] && return
    if ! command -v micromamba >/dev/null; then
        echo "This script needs micromamba on PATH, to install $2 from conda-forge." >&2
        exit 1
    fi
    rm -rf ".servers/$1" # What an interrupted run left.
    micromamba create --quiet --yes --prefix "$PWD/.servers/$1" --override-channels --channel conda-forge "$2"
    touch ".servers/$1/.installed"
}

install llamacpp 'llama.cpp=*=cpu*'
install ollama 'ollama=*=cpu*'
install traefik traefik

# conda-forge has no forward proxy. Debian's is unpacked here, so that this needs no root and starts no
# service. nss_wrapper lets the proxy alone resolve a made-up host name to loopback.
if [ ! -e .servers/proxy/.installed ]; then
    rm -rf .servers/proxy
    mkdir -p .servers/proxy/lists/partial
    cd .servers/proxy
    apt="apt-get -qq -o Dir::State::Lists=$PWD/lists -o Dir::Cache=$PWD -o APT::Sandbox::User=$(id -un)"
    $apt update
    $apt download tinyproxy-bin libnss-wrapper
    for package in *.deb; do dpkg -x "$package" .; done
    rm -rf lists ./*.deb ./*.bin
    touch .installed
fi
