"""Makes what an upgrade must keep, with the last release's SDK: `before.py RUNTIME`. Prints it as JSON."""

import json
import secrets
import sys
import tempfile
from pathlib import Path

from space import Client, credential, policy

# What it answers with exists only in its memory.
ECHO = """
memory=$(head -c 64 /dev/urandom | md5sum | cut -c -32)
while read -r line; do echo "$line $$ $memory"; done
"""
FILL = """
set -e
mkdir -p "$1/directory"; cd "$1"
echo "$2" >directory/text; chmod 640 directory/text; ln directory/text hard; ln -s directory/text soft
head -c 3000000 /dev/urandom >random; truncate -s 5000000 random; touch -d 2001-02-03 random
"""
LIST = """
set -e
cd "$1"; find . -mindepth 1 -name lost+found -prune -o -printf '%p %y %m %u %l\\n' | sort
stat -c '%n %s %Y %h' random hard; sha256sum random soft
"""


def main(runtime):
    client = Client()
    markers = {name: secrets.token_hex(16) for name in ("template", "volume", "file", "env", "secret")}

    def create(volume, **options):
        client.volumes.create(volume, size_mib=64)
        sandbox = client.create("kept", runtime=runtime, volumes={"/data": volume}, **options)
        return sandbox, fill(sandbox, "/data", markers["volume"])

    def fill(sandbox, directory, marker):
        sandbox.run(["sh", "-c", FILL, "sh", directory, marker]).check()
        return sandbox.run(["sh", "-c", LIST, "sh", directory]).check().stdout

    def at_work(name):
        rules = policy(credentials=[credential("token", "allowed.test")])
        sandbox, volume = create(name, env={"KEPT": markers["env"]}, network_policy=rules)
        files = fill(sandbox, "work", markers["file"])
        sandbox.run("rm /etc/issue", user="root").check()
        process = sandbox.start(ECHO, stdin=True)
        process.write("before\n")
        answer = next(iter(process)).data.decode().removeprefix("before")
        process.detach()
        made = {"id": sandbox.id, "volume": volume, "files": files, "process": process.id, "answer": answer}
        return sandbox, made

    with tempfile.TemporaryDirectory() as context:
        Path(context, "built").write_text(markers["template"])
        Path(context, "Dockerfile").write_text("FROM base\nCOPY built /opt/built\nENV BUILT=yes\n")
        client.templates.build("kept", context)
    client.store_template("kept")
    client.set_secret("token", markers["secret"])

    writer, saved = create("saved")
    writer.delete()

    sandbox, woken = at_work("woken")
    sandbox.suspend()

    sandbox, rolled_back = at_work("rolled-back")
    checkpoint = sandbox.checkpoint("earlier")
    sandbox.run("rm -r work/* /data/random").check()
    sandbox.suspend()

    _, started = at_work("started")  # `space down` suspends it.

    made = {"markers": markers, "saved": saved, "checkpoint": checkpoint.id, "list": LIST}
    print(json.dumps(made | {"woken": woken, "rolled_back": rolled_back, "started": started}))


if __name__ == "__main__":
    main(sys.argv[1])
