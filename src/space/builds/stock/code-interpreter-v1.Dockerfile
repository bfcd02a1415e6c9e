FROM base
# One step, since each but the last is stored as a snapshot.
RUN <<'END'
set -e
apt-get update
apt-get install --yes --no-install-recommends nodejs
apt-get clean
# {packages}
# The import makes matplotlib's list of fonts, which takes seconds.
setpriv --reuid=user --regid=user --init-groups --reset-env python3 -c 'import matplotlib.pyplot'
cd "$(python3 -c 'import site; print(site.getsitepackages()[0])')"
mkdir space_interpreter
cd space_interpreter
# {interpreter}
python3 -m compileall -q .
END
USER user
WORKDIR /home/user
CMD ["/usr/bin/python3", "-Im", "space_interpreter"]
