#!/.space/bin/busybox sh
exec /.space/lib/loader --library-path /.space/lib /.space/bin/python3 -I -S -X utf8 -m space.guest.sudo "$@"
