# The first process of a rootless server's guest. It makes what a host with root would serve to overlay.sh.
set -e
for tool in mkdir mount; do alias $tool="/.space/bin/busybox $tool"; done
mkdir /disk/upper /disk/work
mount -t overlay -o lowerdir=/template,upperdir=/disk/upper,workdir=/disk/work overlay /root
mount -o bind /disk/upper /changed # For space.guest.changes.
for volume in $space_volumes; do mount -o bind "/disk/$volume" "/$volume"; done
export space_volumes="changed $space_volumes"
exec /.space/bin/busybox sh /.space/overlay
