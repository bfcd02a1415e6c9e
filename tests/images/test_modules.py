import lzma

from space.images.modules import add_modules


def test_each_name_and_alias_of_a_wanted_module_lists_what_to_load_in_order(tmp_path):
    described = {
        "net/bridge": ["depends=stp,llc", "alias=rtnl-link-bridge", "alias=pci:v*d*"],
        "net/stp": ["depends=llc"],
        "net/llc": ["depends="],
        "net/br-netfilter": ["depends=bridge,built_in"],
        "net/dccp": ["depends=", "alias=net-pf-2-proto-33"],
    }
    (tmp_path / "kernel/net").mkdir(parents=True)
    for name, fields in described.items():
        (tmp_path / f"kernel/{name}.ko.xz").write_bytes(
            lzma.compress("\0".join(["ELF", *fields, ""]).encode())
        )
    (tmp_path / "system/bin").mkdir(parents=True)

    add_modules(tmp_path / "kernel", tmp_path / "system")

    assert (tmp_path / "system/modules/index").read_text().splitlines() == [
        "br_netfilter llc stp bridge br_netfilter",
        "bridge llc stp bridge",
        "llc llc",
        "rtnl_link_bridge llc stp bridge",
        "stp llc stp",
    ]
    unpacked = {path.stem: path.read_bytes()[:3] for path in tmp_path.glob("system/modules/*.ko")}
    assert unpacked == dict.fromkeys(["br_netfilter", "bridge", "llc", "stp"], b"ELF")
