import json


def test_a_sandbox_through_its_whole_life(server):
    def space(*arguments):
        return server.cli(*arguments).stdout.strip()

    def states():
        return [info["state"] for info in json.loads(space("ls", "--json", "--metadata", "life=whole"))]

    space("create", "--name", "whole", "-m", "256", "--metadata", "life=whole", "--max-lifetime", "1H")
    space("exec", "whole", "sh", "-c", "echo first >/file")
    snapshot_id = space("checkpoint", "whole", "first")
    space("exec", "whole", "rm", "/file")
    space("pause", "whole")
    assert states() == ["paused"]
    space("rollback", "whole", "first")
    children = space("fork", "whole", "-n", "2").split()
    failed = server.cli("suspend", "absent", *children, check=False)
    assert (failed.returncode, states()) == (1, ["suspended", "suspended", "running"])
    space("wake", children[0])
    assert "the files of its last snapshot" in server.cli("start", children[1]).stderr
    copy = space("create", "--snapshot", "first", "--metadata", "life=whole", "--idle-timeout", "90")
    space("set-timeout", copy, "2h")
    assert {space("exec", each, "cat", "/file") for each in (*children, copy)} == {"first"}
    assert len(space("rm", "--metadata", "life=whole").split()) == 4
    assert snapshot_id in space("snapshot", "ls")
    space("snapshot", "rm", "first")
    assert snapshot_id not in space("snapshot", "ls", "--json")
