#!/bin/bash
set -e

wait_for() {
    for _ in {1..120}; do
        [[ $(tmux capture-pane -p -t solve) =~ $1 ]] && return
        sleep 1
    done
    return 1
}

tmux new-session -d -s solve bash
tmux send-keys -t solve vault Enter
wait_for 'twice ([0-9]+)\?'
tmux send-keys -t solve $((2 * BASH_REMATCH[1])) Enter
wait_for 'The vault is open'
