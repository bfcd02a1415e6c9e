# The first process where there is no disk: moves into /root, a directory that the host serves.
set -e
for tool in ln mkdir mount pivot_root rmdir umount; do alias $tool="/.space/bin/busybox $tool"; done
mkdir -p /root/.space /root/dev /root/proc /root/sys

mount -t tmpfs -o mode=1777,nosuid,nodev shm /dev/shm
mount -t tmpfs -o mode=755 cgroup /sys/fs/cgroup
for controller in pids cpu; do
    mkdir /sys/fs/cgroup/$controller
    mount -t cgroup -o $controller cgroup /sys/fs/cgroup/$controller
done
# For space.guest.fs.attributes, on the disk and out of sight.
mkdir -p -m 1733 /root/.space/attributes /dev/.space-attributes
mount -o bind /root/.space/attributes /dev/.space-attributes
for point in .space dev proc sys; do mount -o rbind "/$point" "/root/$point"; done
mkdir -m 700 /root/dev/.space
for volume in $space_volumes; do
    mkdir "/root/dev/.space/$volume"
    mount -o bind "/$volume" "/root/dev/.space/$volume"
done

# Not a chroot, in which no process could make a user namespace. Nothing is written to a disk that may be full.
cd /root
mkdir dev/.old
pivot_root . dev/.old
umount -l /dev/.old
rmdir /dev/.old

if [ -z "$space_has_setuid" ] && [ -e /usr/bin/sudo ] && [ ! -e /usr/local/bin/sudo ]; then
    mkdir -p /usr/local/bin && ln -s /.space/bin/sudo /usr/local/bin/sudo || true
fi

if [ -n "$space_probe" ]; then
    exec /.space/lib/loader --library-path /.space/lib /.space/bin/interpreter -I -S -c "print('$space_probe')"
fi
exec /.space/bin/busybox sh /.space/init
