"""`cryptography` is the second reader and writer of PKCS #12. tests/builds/test_java.py runs Java itself."""

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import pkcs12

from space.certificates import new_authority
from space.guest import java, keystores

OURS, THEIRS = (x509.load_pem_x509_certificate(new_authority(name)[1]) for name in ("Ours", "Theirs"))
OUR_DER, THEIR_DER = (each.public_bytes(serialization.Encoding.DER) for each in (OURS, THEIRS))
JKS = keystores.new_store({"theirs": THEIR_DER})


def in_pkcs12(encryption):
    return pkcs12.serialize_java_truststore([pkcs12.PKCS12Certificate(THEIRS, b"theirs")], encryption)


def without_mac(store):
    """As in a JDK. OpenSSL adds one even with no password."""
    return keystores._der(0x30, *keystores._children(store)[:2])


PKCS12 = without_mac(in_pkcs12(serialization.NoEncryption()))


@pytest.mark.parametrize("store", [JKS, PKCS12], ids=["jks", "pkcs12"])
def test_a_certificate_is_added_once_and_its_removal_restores_the_store(store):
    added = keystores.with_certificate(store, "ours", OUR_DER)
    assert (added.count(OUR_DER), added.count(THEIR_DER)) == (1, 1)
    assert keystores.with_certificate(added, "ours", OUR_DER) == added
    assert keystores.without_certificate(added, OUR_DER) == store


def test_openssl_reads_the_result_and_writes_the_same_entry():
    added = keystores.with_certificate(PKCS12, "ours", OUR_DER)
    found = pkcs12.load_pkcs12(added, None).additional_certs
    assert [(each.friendly_name, each.certificate) for each in found] == [
        (b"theirs", THEIRS),
        (b"ours", OURS),
    ]
    assert keystores.with_certificate(PKCS12, "theirs", THEIR_DER) == PKCS12


@pytest.mark.parametrize(
    "store",
    [
        b"",
        b"text",
        JKS[:-1],
        JKS[:-20] + bytes(20),
        PKCS12[:-1],
        in_pkcs12(serialization.BestAvailableEncryption(b"x")),
    ],
    ids=["empty", "text", "cut jks", "jks with a password", "cut pkcs12", "pkcs12 with a password"],
)
def test_a_store_that_would_be_damaged_is_refused(store):
    with pytest.raises(keystores.UnknownStore):
        keystores.with_certificate(store, "ours", OUR_DER)


@pytest.mark.parametrize("had", [[], [THEIRS]], ids=["no authorities", "some"])
def test_the_system_store_is_in_a_template_only_if_a_user_has_added_to_it(tmp_path, monkeypatch, had):
    monkeypatch.setattr(java, "SYSTEM_STORE", store := tmp_path / "cacerts")
    monkeypatch.setattr(java, "_stores", lambda: {store})
    ours, *others = (each.public_bytes(serialization.Encoding.PEM) for each in (OURS, *had))
    (bundle := tmp_path / "bundle").write_bytes(b"".join([*others, ours]))
    java.trust(ours, bundle)
    assert (store.read_bytes().count(OUR_DER), store.read_bytes().count(THEIR_DER)) == (1, len(had))

    bundle.write_bytes(new_authority("Installed later")[1])
    assert java.original_files(ours) == {store: None}

    store.write_bytes(keystores.with_certificate(store.read_bytes(), "mine", b"a user's"))
    saved = java.original_files(ours)[store]
    assert keystores.jks_certificates(saved) == [*[THEIR_DER] * len(had), b"a user's"]
