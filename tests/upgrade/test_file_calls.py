from tests.upgrade.file_calls import check_envd_calls, check_native_calls, check_volume_calls


def test_todays_agent_passes_the_checks_that_the_old_one_must(server):
    server.client.volumes.create("file-calls", size_mib=64)
    with server.client.create(volumes={"/data": "file-calls"}) as sandbox:
        check_native_calls(sandbox)
        check_envd_calls(server, sandbox)
        check_volume_calls(server, "file-calls")
