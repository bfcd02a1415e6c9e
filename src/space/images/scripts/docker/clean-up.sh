# Removes the networks that dockerd has left, which gVisor could not save. dockerd makes them again.
umount --lazy /run/docker /run/containerd
for link in $(sed -n -E 's/^ *(docker0|br-[0-9a-f]{12}|veth[0-9a-f]{7}):.*/\1/p' /proc/net/dev); do
    ip link delete "$link"
done
