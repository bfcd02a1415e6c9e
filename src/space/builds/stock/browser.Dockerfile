FROM base
RUN apt-get update && apt-get install --yes --no-install-recommends chromium fonts-liberation && apt-get clean
RUN <<'END'
cat >/usr/local/bin/start-browser <<'SCRIPT'
#!/bin/sh
set -e
# Chromium has its own list of authorities, and takes the gateway's only as a policy.
mkdir -p /etc/chromium/policies/managed
authority=$(grep -v -e ----- /usr/local/share/ca-certificates/space.crt | tr -d '\n')
echo "{\"CACertificates\": [\"$authority\"]}" >/etc/chromium/policies/managed/space.json
# The sandbox is the boundary; not every runtime has what Chromium's own needs.
exec setpriv --reuid=user --regid=user --init-groups --reset-env \
    chromium --headless --no-sandbox --remote-debugging-port=9222 --user-data-dir=/home/user/.browser \
    --disable-gpu --disable-quic --disable-dev-shm-usage --no-first-run \
    --disable-background-networking --disable-component-update --disable-sync about:blank
SCRIPT
chmod 755 /usr/local/bin/start-browser
END
CMD ["start-browser"]
