FROM base
RUN <<'END'
set -e
apt-get update
if [ -n "${NPM_CONFIG_REGISTRY:-}" ]; then
    # Debian's npm is some 400 packages, which take minutes to install. Its makers' is one archive.
    apt-get install --yes --no-install-recommends nodejs
    curl --fail --silent --show-error --location --output /tmp/npm.tgz "${NPM_CONFIG_REGISTRY%/}/npm/-/npm-10.9.11.tgz"
    echo '3da90f8750d59cdb9ac567a167d74341cbc1026a49abb9271e20d62864b14f9f15d757035426732e1d8dfa98cc51a4f668a6e3cdfa5b82d73c31731e80dec88c  /tmp/npm.tgz' | sha512sum --check
    mkdir -p /usr/local/lib/node_modules/npm
    tar --extract --file /tmp/npm.tgz --strip-components=1 --no-same-owner --directory /usr/local/lib/node_modules/npm
    rm /tmp/npm.tgz
    for name in npm npx; do
        chmod 755 "/usr/local/lib/node_modules/npm/bin/$name-cli.js"
        ln -s "../lib/node_modules/npm/bin/$name-cli.js" "/usr/local/bin/$name"
    done
    echo prefix=/usr/local >/usr/local/lib/node_modules/npm/npmrc
else
    apt-get install --yes --no-install-recommends nodejs npm
fi
apt-get clean
END
