import pytest

from tests.harness.kubernetes import members, running


@pytest.mark.usefixtures("requires_root")
def test_on_cgroup_v2_the_clusters_tests_fail_and_say_why(monkeypatch, tmp_path):
    monkeypatch.setattr(members, "own_cgroups", list)
    with pytest.raises(BaseException, match="need cgroup v1") as raised, running(tmp_path):
        pass
    assert raised.type is pytest.fail.Exception
