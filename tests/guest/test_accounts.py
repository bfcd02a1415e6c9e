import pytest

from space.guest.accounts import find_account
from space.guest.protocol import CallError


def test_a_change_to_the_users_counts_at_once(tmp_path):
    (passwd := tmp_path / "passwd").write_text("a:x:1:1::/a:/bin/sh\n")
    assert find_account("a", tmp_path).uid == 1
    (tmp_path / "new").write_text("a:x:2:1::/a:/bin/sh\n")
    (tmp_path / "new").replace(passwd)
    assert find_account("a", tmp_path).uid == 2
    passwd.unlink()
    with pytest.raises(CallError, match="no user"):
        find_account("a", tmp_path)


@pytest.mark.parametrize("ids", ["4294967295:5", "5:4294967295", "4294967296:5"])
def test_an_id_that_a_process_cannot_have_makes_no_user(tmp_path, ids):
    (tmp_path / "passwd").write_text(f"odd:x:{ids}::/:/bin/sh\nlast:x:4294967294:5::/:/bin/sh\n")
    assert find_account("last", tmp_path).uid == 4294967294
    with pytest.raises(CallError, match="no user 'odd'"):
        find_account("odd", tmp_path)
