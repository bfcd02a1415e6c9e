# Process 1 of every sandbox. While the shell waits for the agent, it also reaps orphans.
# The agent runs on its own loader and libraries, so it needs nothing from the template.
# Fresh pages are dear in a guest, so its allocator keeps the buffers of a stream for the next.
export MALLOC_MMAP_THRESHOLD_=2097152 MALLOC_TRIM_THRESHOLD_=4194304
while :; do
    /.space/lib/loader --library-path /.space/lib /.space/bin/interpreter -I -S -X utf8 -m space.guest </dev/null
    echo "space: the agent ended with code $?; restarting it"
    /.space/bin/busybox sleep 1
done
