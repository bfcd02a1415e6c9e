# What a persistent shell loads first, under bash, dash or BusyBox. `shell.py` is the other side.
# SIGURG makes it abandon a call, and is ignored between calls.
# The user's commands share this shell, so every name has a prefix, and `command` passes over their functions.

# The number goes with a random token, on the shell's own output. A call's output never goes there.
__space_report() { command printf '\n%s %s\n' "$1" "$2"; }

# Takes a token, and the exit code of the last call, which `$?` must still give.
__space_begin() {
    __space_status= __space_flags= __space_pid=$$
    command set +o >|"$__space_directory/options"
    __space_set_traps
    __space_report "$1" 0
    return "$2"
}

# Takes a token. It may be called again after any call.
__space_end() {
    set -- "$1" "${__space_status:-$?}"
    command trap - URG
    # The `-u` and the rest of a script's `set -euxo pipefail` would break later calls, so they go with the `-e`.
    case ${__space_flags-}$- in *e*) command . "$__space_directory/options" ;; esac
    set +e
    __space_pid=
    if command test -s "$__space_directory/traps"; then
        command . "$__space_directory/traps"
        : >|"$__space_directory/traps"
    fi
    __space_report "$1" "$2"
}

# Abandons the call. At an untrapped SIGINT, an interactive shell leaves every loop and function for its prompt.
__space_abort() {
    command trap - URG
    __space_flags=${__space_flags-}$-
    set +e
    command trap >>"$__space_directory/traps"
    command trap - INT
    command kill -s INT "$$"
    : # Bash acts on it only before a command, and forgets it at the end of a trap.
}

if [ -n "${BASH_VERSION-}" ]; then
    # The ERR trap runs just before `set -e` would end the shell.
    __space_on_error='case $-:${BASHPID-} in *e*:$$) __space_status=$?; __space_abort ;; esac'

    # The agent's signal can arrive inside an ERR trap, which would never run again if it were abandoned.
    # A failure there fires no trap, which tells. `return` then leaves both traps properly, and the RETURN
    # trap does the rest. `return` is no use elsewhere: out of `$(...)`, it leaves SIGINT blocked.
    __space_on_signal='\command trap - URG; __space_flags=${__space_flags-}$-; \set +e
        \command trap >>"$__space_directory/traps"
        __space_has_fired=; \command trap __space_has_fired=1 ERR; ((0)); \command trap - ERR
        [[ $__space_has_fired ]] || { \command trap "$__space_on_return" RETURN; \return 0; \command trap - RETURN; }
        __space_abort'
    __space_on_return='{ \command trap - RETURN; __space_abort; } 2>/dev/null'

    __space_set_traps() {
        command trap '{ \eval "$__space_on_signal"; } 2>/dev/null' URG
        command trap -p ERR >|"$__space_directory/scratch"
        command test -s "$__space_directory/scratch" || command trap "{ $__space_on_error; } 2>/dev/null" ERR
    }
    # `exit` ends only the call. It is the usual one in a subshell, in a copy from `declare -f` and between calls.
    # Nothing before the builtin may change `$?`. It is in `eval` because dash cannot parse a function of that name.
    eval 'exit() case ${BASHPID-none} in
        "${__space_pid-}")
            (builtin exit "$@") && :
            { __space_status=$?; __space_abort; } 2>/dev/null
            builtin exit "$__space_status" ;;
        *) builtin exit "$@" ;;
    esac'
    readonly -f __space_report __space_begin __space_end __space_abort __space_set_traps
    set -o errtrace +o history +o histexpand
    shopt -s execfail
else
    __space_set_traps() { command trap '{ __space_abort; } 2>/dev/null' URG; }
fi
unset HISTFILE MAILCHECK TMOUT
exec 2>/dev/null
# Bash reads this for a command that is a string, but not when it is interactive.
[ -z "${BASH_VERSION:+${BASH_ENV-}}" ] || . "$BASH_ENV" </dev/null >/dev/null
set +e
