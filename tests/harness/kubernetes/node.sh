# A node. The directories `lib` and `log` become its /var/lib and /var/log.
source "$(dirname "$0")/common.sh"
hostname "$(basename "$PWD")"
mkdir -p log cni sysctl

# Mounted anew, so that the top of each hierarchy is this node's own group.
umount --lazy /sys
mount -t sysfs -o ro sysfs /sys
mount -t tmpfs cgroup /sys/fs/cgroup
while IFS=: read -r _ controllers _; do
    name=${controllers#name=}
    mkdir "/sys/fs/cgroup/${name:=unified}"
    if [ -z "$controllers" ]; then
        mount -t cgroup2 cgroup2 /sys/fs/cgroup/unified
    else
        mount -t cgroup -o "$controllers" cgroup "/sys/fs/cgroup/$name"
    fi
done </proc/self/cgroup
mount --bind lib /var/lib
mount --bind log /var/log

# The kubelet rewrites these settings of the whole host unless they read as it wants: show it plain files.
for name in vm kernel fs; do mount --bind -o ro "/proc/sys/$name" "/proc/sys/$name"; done
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    name=${setting%=*}
    echo "${setting#*=}" >"sysctl/${name##*/}"
    mount --bind "sysctl/${name##*/}" "/proc/sys/$name"
done
mount --make-rshared / # unshare made it private first, so nothing propagates to the host.

cat >cni/10.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp",
  "ipam": {"type": "host-local", "subnet": "$POD_RANGE", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$PAUSE"
  restrict_oom_score_adj = true # Root may lack CAP_SYS_RESOURCE.
  disable_apparmor = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "/usr/lib/cni"
    conf_dir = "$PWD/cni"
END
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
resolvConf: ""
clusterDNS: [$RESOLVER]
volumePluginDir: /var/lib/kubelet/volume-plugins
authentication: {x509: {clientCAFile: $cluster/tls.crt}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
evictionHard: {memory.available: 0%, nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%, imagefs.inodesFree: 0%}
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
END

containerd --config containerd.toml >containerd.log 2>&1 &
until ctr version >/dev/null 2>&1; do sleep 0.2; done
wait_for_api
kubelet --config kubelet.yaml --kubeconfig "$KUBECONFIG" --node-ip "$ADDRESS" >kubelet.log 2>&1 &
until kubectl get node "$(hostname)" >/dev/null 2>&1; do sleep 0.5; done
proxy --bind-address "$ADDRESS" &
wait
