# Sourced by each member's script, which starts in its own directory below the cluster's.
set -euo pipefail
cluster=$(dirname "$PWD")

# The copy of another test's mount would keep its loop device attached.
findmnt --raw --noheadings --output SOURCE,TARGET | while read -r source target; do
    if [[ $source == /dev/loop* && $PWD != "$target"/* && ($target == /tmp/* || $target == */store) ]]; then
        umount --lazy "$target" || true
    fi
done
mount -t tmpfs run /run

wait_for_api() {
    until kubectl get --raw /readyz >/dev/null 2>&1; do sleep 0.3; done
}

# The conntrack flags keep it from changing settings of the whole host.
proxy() {
    kube-proxy --kubeconfig "$KUBECONFIG" --proxy-mode nftables --cluster-cidr "$PODS" --oom-score-adj 0 \
        --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 \
        "$@" >proxy.log 2>&1
}
