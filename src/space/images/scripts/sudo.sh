#!/.space/bin/busybox sh
# A disk keeps its link to this script when it moves to a kernel that needs no stand-in.
[ -e /dev/.space-sudo ] || exec /usr/bin/sudo "$@"
exec /.space/lib/loader --library-path /.space/lib /.space/bin/interpreter -I -S -X utf8 -m space.guest.sudo "$@"
