# Makes the user $1 if need be, with no tool that an image may lack.
set -eu
if ! grep -q "^$1:" /etc/passwd; then
    id=1000
    while cut -d: -f3 /etc/passwd /etc/group | grep -qx "$id"; do id=$((id + 1)); done
    echo "$1:x:$id:$id::/home/$1:/bin/bash" >>/etc/passwd
    echo "$1:x:$id:" >>/etc/group
    [ ! -e /etc/shadow ] || echo "$1:*:::::::" >>/etc/shadow
    mkdir -p "/home/$1"
    chown "$id:$id" "/home/$1"
fi
mkdir -p /etc/sudoers.d
echo "$1 ALL=(ALL:ALL) NOPASSWD: ALL" >"/etc/sudoers.d/$(echo "$1" | tr . _)"
chmod 440 /etc/sudoers.d/*
# Programs written for E2B install here without sudo.
for shared in /usr/local/bin /usr/local/lib /usr/local/share /usr/local/lib/python3*/*-packages; do
    [ ! -d "$shared" ] || chmod a+w "$shared"
done
