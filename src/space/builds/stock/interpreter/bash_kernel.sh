# The bash kernel. A cell comes as two strings that end in NUL: its variables, quoted, and its code.
# Cells share this shell, so its own names have a prefix.
exec {__space_cells}<&"$1" {__space_events}>&"$2"
eval "exec $1<&- $2>&-"
set --
shopt -s expand_aliases

__space_send() { builtin printf '%s\n' "$1" >&"$__space_events"; }

# A trap can return from only one function. With extdebug, a DEBUG trap that fails with 2 leaves each in turn.
__space_unwinding='((${#BASH_SOURCE[@]} < 2)) || __space_leave'
__space_leave() { return 2; }
__space_on_interrupt='__space_interrupted=1; shopt -s extdebug; trap "$__space_unwinding" DEBUG'

__space_set() {
    local __space_pair __space_name
    __space_undo=
    for __space_pair; do
        __space_name=${__space_pair%%=*}
        [[ $__space_name =~ ^[A-Za-z_][A-Za-z0-9_]*$ ]] || continue
        __space_undo+="unset $__space_name;"
        [[ ! -v $__space_name ]] || __space_undo+="${!__space_name@A};"
        export "$__space_pair"
    done
}

trap : INT
__space_send '{"type": "ready"}'
while IFS= read -rd '' -u "$__space_cells" __space_env && IFS= read -rd '' -u "$__space_cells" __space_code; do
    eval "__space_set $__space_env"
    __space_interrupted=
    trap "$__space_on_interrupt" INT
    __space_send '{"type": "started"}'
    # A loop of its own, so that a cell's stray `break` does not leave ours.
    for _ in 1; do [[ $__space_interrupted ]] || source <(builtin printf '%s\n' "$__space_code"); done
    { __space_status=$?; set +ex; } 2>/dev/null
    trap : INT
    if [[ $__space_interrupted ]]; then
        trap - DEBUG
        shopt -u extdebug
        __space_status=130
    fi
    eval "$__space_undo" 2>/dev/null
    if ((__space_status)); then
        __space_send '{"type": "error", "name": "ExitCode", "value": "'"$__space_status"'", "traceback": ""}'
    fi
    __space_send '{"type": "done"}'
done
