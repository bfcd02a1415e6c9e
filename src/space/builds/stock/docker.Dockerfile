FROM base
# The file in /etc/space has the guest agent start dockerd when a client first connects.
# crun stands in for runc under older gVisor releases.
RUN <<'END'
set -e
apt-get update
apt-get install --yes --no-install-recommends docker.io docker-cli docker-buildx docker-compose crun
apt-get clean
usermod --append --groups docker user
mkdir -p /etc/space /etc/docker
touch /etc/space/docker
END
