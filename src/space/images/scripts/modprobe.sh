#!/.space/bin/busybox sh
# Loads modules by name or alias, for the kernel and for Docker. `space.images.modules` writes the index.
cd /.space/modules || exit
is_live() { read -r state 2>/dev/null <"/sys/module/$1/initstate" && [ "$state" = live ]; }
status=0
for name; do
    case $name in -*) continue ;; esac
    if ! line=$(grep -m 1 "^${name//-/_} " index); then
        # The template may have modules of its own.
        [ -x /sbin/modprobe ] && /sbin/modprobe -q -- "$name" || status=1
        continue
    fi
    for module in ${line#* }; do
        # It fails if another process has just loaded the module.
        is_live "$module" || insmod "$module.ko" || is_live "$module" || status=1
    done
done
exit $status
