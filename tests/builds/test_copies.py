"""COPY, ADD, variables and ONBUILD. Each expected text but LINKED is also what BuildKit 0.32 gave."""

import gzip
import os

from tests.builds.conftest import APPLETS
from tests.harness.images import busybox_layer
from tests.harness.oci import layer, member

FILES = {
    "a.txt": "a",
    "b.md": "b",
    "run.sh": "run",
    "src/main.py": "",
    "src/notes.md": "",
    "src/lib/keep.md": "",
    "src/lib/util.py": "",
    "src/vendor/big.py": "",
}
LIST = "cd /out && find . -mindepth 1 | sort | while read -r name; do stat -c '%n %a %u:%g' $name; done"

COPIES = """\
FROM tiny AS stage
RUN mkdir -p /made/deep && echo x >/made/deep/file && busybox chown -R 7:8 /made

FROM tiny
WORKDIR /out
RUN mkdir exists
COPY a.txt b.md exists
COPY ../a.txt absent* optional/
COPY absent* nothing/
COPY --chmod=u=rwX,go=X a.txt run.sh src/lib symbolic/
COPY --chmod=0770 --chown=5 --link a.txt linked
COPY --chmod=777 a.txt open/to/all
COPY --exclude=*.md --exclude=vendor src excluded
COPY --exclude=**/*.md --exclude=!lib/keep.md --exclude=**/*.py src excepted
COPY --parents src/**/*.md a.txt parents/
COPY --parents --exclude=lib/*.md src/./lib pivot/
COPY --parents --from=stage /made/deep/file owned/
ADD --chmod=600 packed.tgz a.txt added/
ADD --unpack=false packed.tgz whole/
COPY --chown="app:staff" <<one <<two inline/
1
one
2
two
"""
COPIED = """\
./added 755 0:0
./added/a.txt 600 0:0
./added/inner 640 3:4
./excepted 755 0:0
./excepted/lib 755 0:0
./excepted/lib/keep.md 644 0:0
./excepted/vendor 755 0:0
./excluded 755 0:0
./excluded/lib 755 0:0
./excluded/lib/keep.md 644 0:0
./excluded/lib/util.py 644 0:0
./excluded/main.py 644 0:0
./exists 755 0:0
./exists/a.txt 644 0:0
./exists/b.md 644 0:0
./inline 755 1234:50
./inline/one 644 1234:50
./inline/two 644 1234:50
./linked 770 5:5
./open 777 0:0
./open/to 777 0:0
./open/to/all 777 0:0
./optional 755 0:0
./optional/a.txt 644 0:0
./owned 755 0:0
./owned/made 755 7:8
./owned/made/deep 755 7:8
./owned/made/deep/file 644 7:8
./parents 755 0:0
./parents/a.txt 644 0:0
./parents/src 755 0:0
./parents/src/lib 755 0:0
./parents/src/lib/keep.md 644 0:0
./parents/src/notes.md 644 0:0
./pivot 755 0:0
./pivot/lib 755 0:0
./pivot/lib/util.py 644 0:0
./symbolic 755 0:0
./symbolic/a.txt 600 0:0
./symbolic/keep.md 600 0:0
./symbolic/run.sh 711 0:0
./symbolic/util.py 600 0:0
./whole 755 0:0
./whole/packed.tgz 644 0:0
"""

LINKS = """\
WORKDIR /links
RUN mkdir -p real/sub && for name in dir file parent sub plain chmod; do busybox ln -s real $name; done
COPY --link a.txt dir/
COPY --link a.txt file
COPY --link a.txt parent/below/
COPY --link a.txt sub/sub
COPY --link=false a.txt plain/
COPY --link --chmod=644 b.md chmod/
"""
# As Docker's reference describes `--link`. BuildKit's source ignores the flag beside `--chmod`.
LINKED = """\
./chmod symbolic link
./dir directory
./dir/a.txt regular file
./file regular file
./parent directory
./parent/below directory
./parent/below/a.txt regular file
./plain symbolic link
./real directory
./real/a.txt regular file
./real/b.md regular file
./real/sub directory
./sub directory
./sub/sub regular file
"""

VARIABLES = r"""
FROM tiny AS first
ENV V=old KEPT=env
ARG V=new KEPT INHERITED=arg
ARG VERSION=3.12.1
ENV R=${VERSION%.*}
ONBUILD RUN echo "triggered $V $INHERITED" >>/r
COPY <<EOF /r
$V '$KEPT' "$R" ${VERSION//./-} \$V
EOF
COPY <<-"EOF" /quoted
	$V \n
	EOF
RUN <<EOF
#!/bin/sh -e
cat /quoted >>/r
echo "script $V" >>/r
EOF

FROM --platform=linux/s390x tiny AS unneeded
RUN --security=insecure true

FROM first
RUN <<A cat >>/r && cat <<B >>/r
$V
A
$R
B
"""
WRITTEN = """\
new 'env' "3.12" 3-12-1 $V
$V \\n
script new
triggered old arg
old
3.12
"""


def write_context(directory):
    for name, text in FILES.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o744 if name.endswith(".sh") else 0o644)
        os.chown(path, 9, 9)
    packed = layer(member("inner", "", mode=0o640, uid=3, gid=4))
    (directory / "packed.tgz").write_bytes(gzip.compress(packed))
    for path in (directory / "packed.tgz", *filter(os.path.isdir, directory.rglob("*"))):
        path.chmod(0o755 if path.is_dir() else 0o644)


def test_every_form_of_copy(build, run, tmp_path):
    write_context(tmp_path)
    build(COPIES + LINKS)
    assert run(f"{LIST}; cd /links && stat -c '%n %F' $(find . -mindepth 1 | sort)") == COPIED + LINKED


def test_variables_here_documents_and_triggers(build, run):
    build(VARIABLES)
    assert run("cat /r") == WRITTEN


def test_python_is_dockers_and_its_triggers_get_the_context(server, local_registry, build, run, tmp_path):
    config = {"OnBuild": ["COPY input /copied"]}
    local_registry.push("library/python", [busybox_layer(server, *APPLETS)], {"config": config})
    server.client.templates.tag("tiny", "python")
    (tmp_path / "input").write_text("from the context")
    try:
        build("FROM python\nONBUILD ENV SECOND=yes")
        assert run("cat /copied") == "from the context"
        build("FROM made", "child")
        assert run("echo $SECOND", "child") == "yes\n"
        build("FROM space/python")
        assert run("ls /copied || echo none") == "none\n"
    finally:
        server.client.templates.delete("python")
