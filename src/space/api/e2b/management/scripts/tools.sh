# Commands run in bash, and ready checks use the rest.
set -u
missing=
for need in bash:bash sudo:sudo curl:curl git:git ss:iproute2 pgrep:procps; do
    command -v "${need%:*}" >/dev/null || missing="$missing ${need#*:}"
done
if [ -n "$missing" ]; then
    if command -v apt-get >/dev/null; then
        apt-get update -qq &&
            DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends ca-certificates $missing
    elif command -v apk >/dev/null; then
        apk add --no-cache ca-certificates $missing
    else
        false
    fi || echo "Note: these could not be installed:$missing"
fi
# The SDKs know no other shell.
if [ ! -x /bin/bash ]; then
    shell=$(command -v bash) || {
        shell=/bin/sh
        echo "Note: the image has no bash, so /bin/bash runs /bin/sh"
    }
    printf '#!/bin/sh\nexec %s "$@"\n' "$shell" >/bin/bash
    chmod 755 /bin/bash
fi
