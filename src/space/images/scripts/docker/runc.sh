#!/bin/sh
# The runc that Docker finds first: it has `space.guest.docker.runc` adapt each container to the sandbox.
runc=/run/docker/bin/real-runc
python="/.space/lib/loader --library-path /.space/lib /.space/bin/interpreter -I -S -X utf8"
case " $* " in
*" create "* | *" run "* | *" exec "*) exec $python -m space.guest.docker.runc $runc "$@" ;;
*) exec $runc "$@" ;;
esac
