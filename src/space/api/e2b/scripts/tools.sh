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
[ -x /bin/bash ] || { echo "E2B's SDKs run every command with /bin/bash, which this image lacks"; exit 1; }
# A login shell keeps the PATH that it is given.
[ ! -f /etc/profile ] || sed -i -E 's/^([[:space:]]*)(export )?PATH=.*/\1:/' /etc/profile
