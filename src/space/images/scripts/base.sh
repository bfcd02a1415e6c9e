#!/bin/sh
# Finishes the default template, whose root is $1.
set -eu
chroot "$1" useradd --create-home --uid 1000 --shell /bin/bash --groups sudo user
cd "$1"
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >etc/sudoers.d/user
chmod 440 etc/sudoers.d/user
printf '127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n' >etc/hosts
# A login shell keeps the PATH that it is given, and the exit status of what it ran.
sed -i '/^if .*id -u/,/^export PATH/d' etc/profile
rm home/user/.bash_logout
# The sandbox is the virtual environment.
printf '[global]\nbreak-system-packages = true\nroot-user-action = ignore\n' >etc/pip.conf
# Only for the build: a sandbox's own installs should be as safe as anywhere.
sed -i '/force-unsafe-io/d' etc/dpkg/dpkg.cfg.d/99mmdebstrap
# Manual pages are left out, but some packages, such as Java's, fail if they cannot link theirs here.
for section in 1 2 3 4 5 6 7 8; do mkdir -p "usr/share/man/man$section"; done
