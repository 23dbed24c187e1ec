#!/bin/sh
# The tests need Chromium, Firefox and Node. This installs Debian's packages where it may, and otherwise says how.
set -eu

has() { command -v "$1" >/dev/null; }

missing=""
has chromium || has chromium-browser || missing="chromium fonts-dejavu-core fonts-liberation"
has firefox-esr || has firefox || missing="$missing firefox-esr"
has npm || missing="$missing nodejs npm"
[ -n "$missing" ] || exit 0

as_root=""
[ "$(id -u)" = 0 ] || as_root="sudo -n"
if has apt-get && $as_root apt-get update -qq 2>/dev/null &&
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing >/dev/null; then
    exit 0
fi

echo "Could not install: $missing" >&2
echo "On Debian, run: sudo apt-get install $missing. Elsewhere, put chromium, firefox and npm on the PATH." >&2
# Without a browser its tests are skipped, except in CI.
has npm && [ -z "${CI:-}" ]
