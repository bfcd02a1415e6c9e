# Process 1 of every sandbox. While the shell waits for the agent, it also reaps orphans.
# The agent runs on its own loader and libraries, so it needs nothing from the template.
while :; do
    /.space/lib/loader --library-path /.space/lib /.space/bin/interpreter -I -S -X utf8 -m space.guest </dev/null
    echo "space: the agent ended with code $?; restarting it"
    /.space/bin/busybox sleep 1
done
