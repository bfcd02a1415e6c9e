# The first process where there is no disk: lays the writable /disk over the read-only /template.
set -e
for tool in ln mkdir mount pivot_root rmdir umount; do alias $tool="/.space/bin/busybox $tool"; done
mkdir /disk/upper /disk/work
mount -t overlay -o lowerdir=/template,upperdir=/disk/upper,workdir=/disk/work overlay /root
mkdir -p /root/.space /root/dev /root/proc /root/sys

mount -t tmpfs -o mode=1777,nosuid,nodev shm /dev/shm
mount -t tmpfs -o mode=755 cgroup /sys/fs/cgroup
for controller in pids cpu; do
    mkdir /sys/fs/cgroup/$controller
    mount -t cgroup -o $controller cgroup /sys/fs/cgroup/$controller
done
for point in .space dev proc sys; do mount -o rbind "/$point" "/root/$point"; done
# For space.guest.changes.
mkdir -m 700 /root/dev/.space /root/dev/.space/changed
mount -o bind /disk/upper /root/dev/.space/changed
# For space.guest.volumes.
for volume in /disk/volume*; do
    if [ -d "$volume" ]; then
        mkdir "/root/dev/.space/${volume##*/}"
        mount -o bind "$volume" "/root/dev/.space/${volume##*/}"
    fi
done

# Not a chroot, in which no process could make a user namespace.
cd /root
mkdir .old
pivot_root . .old
umount -l /.old
rmdir /.old

if [ -e /usr/bin/sudo ] && [ ! -e /usr/local/bin/sudo ]; then
    mkdir -p /usr/local/bin
    ln -s /.space/bin/sudo /usr/local/bin/sudo
fi

if [ -n "$space_probe" ]; then
    exec /.space/lib/loader --library-path /.space/lib /.space/bin/interpreter -I -S -c "print('$space_probe')"
fi
exec /.space/bin/busybox sh /.space/init
