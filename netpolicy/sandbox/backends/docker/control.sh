# The main command of a container that lasts. Docker cannot signal a command that it has added to a container, so this
# does. It uses only built-ins, and so works when the sandbox can start no more processes. It ends with its input.

# The command's first process adopts its orphans. While that is stopped, every descendant becomes its child in turn.
kill_tree() {
    kill -s STOP "$1" || return
    before=none
    while :; do
        children= alive=
        for process in /proc/[0-9]*; do
            while read -r field value _; do
                case $field in
                State:) state=$value ;;
                PPid:)
                    if [ "$value" = "$1" ]; then
                        kill -s KILL "${process#/proc/}"
                        children="$children $process"
                        [ "$state" = Z ] || alive=yes
                    fi
                    break
                    ;;
                esac
            done <"$process/status"
        done
        [ -z "$alive" ] && [ "$children" = "$before" ] && break
        before=$children
    done
    kill -s KILL "$1"
}

trap '' HUP INT QUIT TERM USR1 USR2  # So that `pkill sh` does not end the sandbox.
echo ready
exec >/dev/null 2>&1
while read -r signal pid; do
    case $signal in
    9) kill_tree "$pid" ;;
    *) kill "-$signal" "$pid" ;;
    esac
done
