import subprocess

import pytest

from space.guest.profile import keep_path, original_file


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ('if :; then\n\tPATH="/usr/local/bin:/usr/bin:/bin:/usr/games"\nfi\nexport PATH\n', "/given"),
        ("export PATH=/usr/local/sbin:/sbin:/bin \nPATH=$PATH:/added", "/given:/added"),
        ("export PATH='/bin'\n", "/given"),
        ("PATH=/opt/own/bin:/bin\n", "/opt/own/bin:/bin"),
    ],
)
def test_only_a_reset_to_the_systems_directories_is_disabled_and_that_can_be_undone(tmp_path, text, path):
    (profile := tmp_path / "profile").write_text(text)
    keep_path(profile)
    keep_path(profile)
    shown = subprocess.check_output(["/bin/sh", "-c", f". {profile}; echo $PATH"], env={"PATH": "/given"})
    assert shown.decode() == f"{path}\n"
    assert original_file(profile).get(profile, profile.read_bytes()) == text.encode()
