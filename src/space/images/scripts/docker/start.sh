# Becomes dockerd, for `space.guest.docker.service`, which passes the listening socket as descriptor 3.
# The last line of output is shown to the user if it fails.
set -e
fail() { echo "$*"; exit 1; }

# Within the workload's limits, before anything else runs.
mkdir -p "$daemon_group"
echo 0 >"$daemon_group/cgroup.procs"
if [ "$kernel" = gvisor ]; then echo 0 >/sys/fs/cgroup/pids/workload/cgroup.procs; fi
echo 0 >/proc/self/oom_score_adj

# /run is on the disk, where an earlier boot's state would be taken for running processes.
for directory in /run/docker /run/containerd; do
    mkdir -p $directory
    umount --lazy $directory 2>/dev/null || true
    mount -t tmpfs -o mode=755,nosuid docker $directory
done
mkdir /run/docker/bin
runtime=runc
if [ "$(stat -c %i /proc)" != 1 ]; then runtime=crun; export SPACE_USES_CRUN=1; fi # See `space.guest.docker.crun`.
real_runc=$(command -v $runtime) || fail "the template has no $runtime"
ln -s "$real_runc" /run/docker/bin/real-runc
ln -s /.space/docker/runc /run/docker/bin/runc
export PATH="/run/docker/bin:$PATH"
set -- --host=fd:// --pidfile=/run/docker/dockerd.pid --cgroup-parent="$cgroup_parent"

# The agent serves whoever has the host's address, and a container may forge packets.
if [ "$kernel" = gvisor ]; then
    # Docker needs it to be mounted, though gVisor does not enforce it.
    mkdir -p /sys/fs/cgroup/devices
    [ -e /sys/fs/cgroup/devices/cgroup.procs ] || mount -t cgroup -o devices cgroup /sys/fs/cgroup/devices
    # dockerd would take overlay2 even where that cannot mark a file as removed.
    rm -f /var/lib/docker/probe
    [ ! -e /var/lib/docker/vfs ] && mknod /var/lib/docker/probe c 0 0 2>/dev/null || export DOCKER_DRIVER=vfs
    rm -f /var/lib/docker/probe
    nsenter --pid=/proc/self/ns/pid true 2>/dev/null || export SPACE_LACKS_EXEC=1
    # gVisor has only the legacy interface, and too little of that for Docker's own rules.
    # Older releases ignore -o in POSTROUTING, and would translate the sandbox's connections to localhost.
    ln -s "$(command -v iptables-legacy)" /run/docker/bin/iptables
    echo 1 >/proc/sys/net/ipv4/ip_forward
    iptables-legacy-restore <<END
*filter
-A INPUT -s $host_address ! -i eth0 -j DROP
-A FORWARD -i eth0 -j ACCEPT
-A FORWARD -o eth0 -j ACCEPT
-A FORWARD -d 172.17.0.1 -j ACCEPT
-A FORWARD -j DROP
COMMIT
*nat
-A POSTROUTING -s 127.0.0.0/8 -j ACCEPT
-A POSTROUTING ! -s $guest_address -o eth0 -p tcp -j SNAT --to-source $guest_address
-A POSTROUTING ! -s $guest_address -o eth0 -p udp -j SNAT --to-source $guest_address
COMMIT
END
    set -- "$@" --iptables=false --ip6tables=false
else
    ln -s /.space/bin/modprobe /run/docker/bin/modprobe
    echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter
    # A published port must not take the host's connections from the agent.
    rule="PREROUTING -t nat -i eth0 -p tcp --dport $agent_port -j ACCEPT"
    { iptables -C $rule 2>/dev/null || iptables -I $rule; } &&
        unshare --net sh -c 'ip link add type bridge && ip link add type veth' ||
        fail "the sandbox's kernel lacks nftables, bridge or veth. The server's operator must build them" \
            "into guest_kernel, or name their directory in guest_kernel_modules"
fi

LISTEN_FDS=1 LISTEN_PID=$$ exec dockerd "$@"
