#!/busybox sh
# A virtual machine's first process: finds its disks and its link, then hands over to the system image.
set -e
/busybox mount -t devtmpfs dev /dev
exec </dev/null >/dev/console 2>&1
/busybox mount -t proc proc /proc
mount -t sysfs sys /sys
. /settings

for module in $modules; do insmod "/$module.ko"; done

if [ -n "$space_probe" ]; then
    echo "$probe_reply"
    read -r command </dev/console
    /busybox sh -c "$command"
    reboot -f
fi

# Report free blocks from 256 KiB up. Each can cost Firecracker a mapping, so a large guest uses larger ones.
read -r _ total_kib _ </proc/meminfo
for order in 6 7 8 9 10; do [ $((total_kib / (4 << order))) -gt 32768 ] || break; done
setting=/sys/module/page_reporting/parameters/page_reporting_order
if [ -e $setting ]; then echo "$order" >$setting; fi

ip link set lo up
ip address add "$guest_address" dev eth0
ip link set eth0 up
ip route add default via "$host_address"

for disk in vda vdb; do
    if [ "$(cat /sys/block/$disk/ro)" = 1 ]; then system=$disk; else root=$disk; fi
done
mount -t ext4 -o noatime,noinit_itable "/dev/$root" /root
mkdir -p /root/.space /root/dev /root/proc /root/sys
mount -t ext4 -o ro "/dev/$system" /root/.space

# Any other module is loaded when it is needed, such as when one of these devices is first opened.
if [ -e /root/.space/bin/modprobe ]; then echo /.space/bin/modprobe >/proc/sys/kernel/modprobe; fi
mkdir -p /dev/net
[ -e /dev/net/tun ] || mknod /dev/net/tun c 10 200
[ -e /dev/fuse ] || mknod /dev/fuse c 10 229
chmod 666 /dev/net/tun /dev/fuse

mkdir /dev/pts /dev/shm
mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts /dev/pts
mount -t tmpfs -o mode=1777,nosuid,nodev shm /dev/shm
mount -t cgroup2 -o favordynmods cgroup /sys/fs/cgroup
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
for point in dev sys proc; do mount -o move "/$point" "/root/$point"; done

ulimit -n 65536
exec /busybox switch_root /root /.space/bin/busybox sh /.space/init
