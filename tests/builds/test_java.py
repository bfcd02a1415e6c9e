"""Java trusts the gateway, however and whenever it was installed. This fetches Debian's JDK."""

import pytest

from space import policy

# The gateway refuses this over TLS, so a status shows that Java has verified its certificate.
FETCH = """
public class Fetch {
    public static void main(String[] arguments) throws Exception {
        var connection = java.net.URI.create("https://192.0.0.1").toURL().openConnection();
        System.out.println(((java.net.HttpURLConnection) connection).getResponseCode());
    }
}
"""
# What an archive gives: a JDK with a store of its own, which has never heard of the gateway.
AS_IF_FROM_AN_ARCHIVE = """
set -e
store=/usr/lib/jvm/default-java/lib/security/cacerts
rm $store /etc/default/cacerts
keytool -J-Dkeystore.pkcs12.certProtectionAlgorithm=NONE -J-Dkeystore.pkcs12.macAlgorithm=NONE \\
    -importcert -noprompt -storepass changeit \\
    -file "$(ls /usr/share/ca-certificates/mozilla/* | head -1)" -keystore $store
"""
JAVA = "java -XX:TieredStopAtLevel=1 -cp /srv Fetch"


@pytest.mark.exhaustive
def test_a_jdk_from_apt_from_an_archive_and_in_a_template(builder):
    sandbox = builder.client.create(network_policy=policy(profiles=["packages"]))
    sandbox.files.write("/srv/Fetch.java", FETCH)
    install = "apt-get update && apt-get install --yes --no-install-recommends default-jre-headless"
    compile_it = "java -m jdk.compiler/com.sun.tools.javac.Main /srv/Fetch.java"
    sandbox.run(f"{install} && {compile_it}", timeout=1200).check()
    result = sandbox.run(JAVA, user="user")
    assert (result.stdout, result.stderr) == ("403\n", "")

    sandbox.run(AS_IF_FROM_AN_ARCHIVE).check()
    assert "PKIX" in sandbox.run(f"env -i {JAVA}").stderr
    script = f"{JAVA}; sudo {JAVA}; sudo su - -c '{JAVA}'"
    assert sandbox.run(script, user="user").stdout == "403\n" * 3

    builder.client.templates.save("with-java", sandbox.id)
    try:
        result = builder.client.create("with-java").run(f"env -i {JAVA}; {JAVA}")
        assert (result.stdout, result.stderr) == ("403\n" * 2, "")
    finally:
        builder.client.templates.delete("with-java")
