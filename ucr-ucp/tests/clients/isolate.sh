#!/bin/sh
# Runs a command without capabilities, with only loopback, and with some libraries unloadable.
# The processes that it starts end with it.
#
# usage: [OVERLAY=DIRECTORY] [HIDE=PATTERNS] isolate.sh COMMAND...
#
# OVERLAY holds unpacked Debian packages, which then seem to be installed.
set -eu

if [ $$ != 1 ]; then
    exec unshare --map-root-user --mount --net --pid --kill-child --mount-proc "$0" "$@"
fi

ip link set lo up
mount -t tmpfs none /dev/shm
if [ -n "${OVERLAY:-}" ]; then
    for tree in /etc /usr; do mount -t overlay -o "lowerdir=$OVERLAY$tree:$tree" none $tree; done
fi
# A pattern that matches nothing fails here, so that no test passes on a UCX that has moved.
for path in ${HIDE:-}; do
    if [ -d "$path" ]; then mount -t tmpfs none "$path"; else mount --bind /dev/null "$path"; fi
done
# The shell stays, since process 1 ignores the signals by which a failing program ends itself.
setpriv --bounding-set -all --no-new-privs "$@"
