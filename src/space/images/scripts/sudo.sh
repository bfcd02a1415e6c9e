#!/.space/bin/busybox sh
exec /.space/lib/loader --library-path /.space/lib /.space/bin/interpreter -I -S -X utf8 -m space.guest.sudo "$@"
