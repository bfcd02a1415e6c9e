import platform

import pytest

from space.linux import hardware

INTEL = """processor\t: 0
vendor_id\t: GenuineIntel
cpu family\t: 6
model\t\t: 85
model name\t: Intel(R) Xeon(R) Platinum 8259CL CPU @ 2.50GHz
stepping\t: 7
microcode\t: 0x5003901
"""
GRAVITON = """processor\t: 0
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x3
CPU part\t: 0xd0c
CPU revision\t: 1
"""


@pytest.mark.parametrize(
    ("machine", "cpuinfo", "release", "words"),
    [
        ("x86_64", INTEL, "6.12.48+deb13-amd64", "Linux 6.12 on GenuineIntel family 6 model 85 stepping 7"),
        ("x86_64", INTEL, "6.18-rc1", "Linux 6.18 on GenuineIntel family 6 model 85 stepping 7"),
        ("aarch64", GRAVITON, "6.8.0-1021-aws", "Linux 6.8 on 0x41 part 0xd0c variant 0x3 revision 1"),
    ],
)
def test_what_a_snapshot_records_of_its_host(tmp_path, monkeypatch, machine, cpuinfo, release, words):
    (tmp_path / "cpuinfo").write_text(cpuinfo)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(platform, "release", lambda: release)
    assert hardware.snapshot_host(str(tmp_path / "cpuinfo")).description == words
