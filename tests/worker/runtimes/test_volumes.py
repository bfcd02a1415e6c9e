import pytest

FILL = """
    set -e; cd /data; mkdir -m 710 dir; echo one >dir/file; ln dir/file hard; ln -s /nowhere soft
    chown 7:8 hard; chmod 4755 hard; touch -d "2001-01-01 0:0:0.123456789" hard; truncate -s 20M holes
    deep=$(printf "%0200d/" $(seq 20))$(printf "%040d" 0); mkdir -p $deep; (cd $deep; touch f)
"""
SHOW = "cd /data; stat -c '%N %a %u %g %h' dir soft; stat -c '%a %u %g %h %y' hard; cat hard; sha256sum holes"


@pytest.fixture
def volume(server):
    yield server.client.volumes.create("data", size_mib=64).name
    server.client.volumes.release("data")
    server.client.volumes.delete("data")


def test_a_volume_keeps_its_files_and_its_size_from_one_sandbox_to_the_next(server, runtime, create, volume):
    with create(volumes={"/data": volume}) as writer:
        before = writer.run(f"{FILL} {SHOW}").check().stdout
        assert "No space left" in writer.run("head -c 70M /dev/zero >/data/big; rm /data/big").stderr
        writer.suspend()  # Deleting it must then look inside its snapshot.
    for other in {runtime, "gvisor"} & {offer.runtime for offer in server.menu().offers}:
        with server.client.create(runtime=other, volumes={"/data": f"{volume}:ro"}) as reader:
            assert reader.run(SHOW).check().stdout == before
            assert "Read-only file system" in reader.run("touch /data/new").stderr


def test_a_working_copy_is_rolled_back_forked_and_started_anew_with_its_sandbox(create, volume):
    with create(volumes={"/data": volume}) as writer:
        writer.run("echo kept >/data/log").check()
        writer.checkpoint("early")
        writer.run("echo undone >>/data/log").check()
        writer.rollback("early")
        [child] = writer.fork()
        assert child.run("echo child >>/data/log; cat /data/log").stdout == "kept\nchild\n"
        writer.suspend()
        writer.start_from_disk()
        writer.run("echo parent >>/data/log").check()
        writer.pause()
    child.delete()
    assert create(volumes={"/data": volume}).files.read_text("/data/log") == "kept\nparent\n"
