"""The contract suite: every test here runs on every runtime."""

import os

import pytest

from space.model.runtimes import Isolation

# What repeats an operation many times, or moves much data, takes minutes under emulation.
_REPETITIVE = {
    "test_a_full_disk_keeps_the_old_file",
    "test_the_exit_never_overtakes_long_output",
    "test_transfers_wait_through_saves_and_no_copy_has_half_of_one",
    "test_a_synced_directory_follows_commands_and_survives_a_rollback",
    "test_each_sandbox_has_a_boot_id_that_it_keeps",
    "test_setuid_programs_work_as_on_linux",
    "test_a_shell_is_saved_and_copied_with_its_sandbox",
    "test_strings_and_shells_use_the_best_shell_that_there_is",
    "test_a_shell_outlives_a_memory_hog_and_says_if_it_was_one",
    "test_a_pattern_that_would_fill_the_memory_costs_only_its_file",
    "test_a_repeated_edit_is_applied_once_also_in_a_fork_and_after_a_restart",
    "test_edits_and_a_stuck_search_go_on_through_a_fork",
    "test_edits_at_once_lose_nothing",
    "test_each_refusal_of_a_file_tool_names_its_cause",
    "test_a_search_passes_over_what_would_hang_it_and_names_what_it_cannot_read",
    "test_a_counter_and_unsynced_files_come_through_twenty_rounds",
    "test_a_cut_write_leaves_the_old_file_whoever_owns_it",
    "test_a_fork_bomb_costs_only_its_own_command",
    "test_a_fork_has_its_parents_processes_and_its_own_identity",
    "test_a_kernel_upgrade_costs_a_suspended_sandbox_no_file",
    "test_a_suspension_fails_an_upload_and_the_wake_has_none_of_it",
    "test_a_last_save_that_the_guest_fails_is_made_from_its_disk",
    "test_a_volume_keeps_whatever_its_filesystem_holds",
    "test_a_reader_keeps_its_version_when_the_volume_is_rewritten_and_deleted",
    "test_readers_share_one_copy_that_none_can_change_for_the_others",
    "test_a_working_copy_is_rolled_back_forked_and_started_anew_with_its_sandbox",
    "test_an_archive_is_unpacked_whole_or_not_at_all",
    "test_each_append_beside_saves_is_applied_once",
    "test_output_that_nobody_reads_is_kept_whole_and_is_no_part_of_the_files",
    "test_an_image_with_musl_and_no_shell_serves_from_its_first_moment",
    "test_a_saved_template_has_the_files_of_one_moment",
    "test_a_mount_over_what_the_start_command_uses_is_warned_of",
    "test_a_background_log_outlasts_a_start_from_the_disk",
    "test_a_steps_mounts_are_gone_after_it",
    "test_synced_files_survive_the_runtimes_death",
    "test_the_disk_has_its_size_and_a_full_one_still_wakes_and_starts",
    "test_memory_grows_under_running_processes_or_else_waits",
    "test_the_exit_never_overtakes_short_output",
    "test_freed_memory_goes_back_and_live_memory_outlasts_a_fork_and_a_wake",
    "test_a_full_disk_costs_only_its_own_sandbox",
    "test_attributes_watchers_and_metrics_go_through_a_suspension",
    "test_a_daemon_is_listed_with_its_command_and_killed_with_its_children",
}
# These test the server, or a weakness of gVisor's. CI has other tests for the little that QEMU adds to them.
_NOT_ABOUT_VIRTUAL_MACHINES = {
    "test_a_file_larger_than_memory_goes_in_and_out_and_the_server_stays_flat",
    "test_a_hog_that_takes_all_at_once_costs_only_its_own_command",
    "test_a_hostile_agent_costs_only_its_own_sandbox",
    "test_a_process_that_holds_a_deleted_file_costs_no_file",
    "test_a_reader_loses_nothing_of_a_flood",
    "test_a_size_beyond_the_host_is_refused_at_once",
    "test_a_writers_changes_reach_the_object_store_while_it_lives",
    "test_dev_tty_is_the_commands_terminal_whatever_its_streams_are",
    "test_libevent_avoids_a_poll_that_would_make_it_spin_also_after_sudo_and_login",
}


def pytest_itemcollected(item):
    if "[qemu" in item.name:
        is_left_out = item.originalname in _REPETITIVE | _NOT_ABOUT_VIRTUAL_MACHINES
        item.add_marker("exhaustive" if is_left_out else "slow")


@pytest.fixture(
    scope="session", params=["gvisor", "qemu", pytest.param("firecracker", marks=pytest.mark.firecracker)]
)
def runtime(request, shared_server):
    if request.param == "firecracker" and (why := shared_server.runtimes().unavailable.get("firecracker")):
        pytest.skip(f"`bin/test -m firecracker` with SPACE_FIRECRACKER_DIR set runs it; here {why}")
    return request.param


@pytest.fixture
def create(server, runtime):
    return lambda **options: server.client.create(runtime=runtime, **options)


@pytest.fixture(scope="module")
def sandbox(shared_server, runtime):
    with shared_server.client.create(runtime=runtime) as created:
        yield created


@pytest.fixture
def is_debians_gvisor(runtime):
    """It cannot save a process that holds a deleted file, nor set extended attributes."""
    return runtime == "gvisor" and not os.environ.get("SPACE_GVISOR_DIR")


@pytest.fixture
def virtual_machine(server, runtime, create):
    if server.runtimes().choose(runtime, {}).isolation == Isolation.USERSPACE_KERNEL:
        pytest.skip("only a virtual machine has a Linux kernel of its own")
    return create()
