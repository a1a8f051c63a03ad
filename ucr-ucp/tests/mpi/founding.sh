# shellcheck shell=sh
# The surroundings of the jobs in founding.rs. It runs as root in the rig's namespaces.

as_nobody() {
    setpriv --reuid 65534 --regid 65534 --clear-groups "$@"
}

# Puts the job's files where any user can read them, and where a private /tmp does not hide them.
stage() {
    peers=${0%/*}
    ucr-run --install /dev/shm/stage >/dev/null
    cp program "$(command -v confine)" /dev/shm/stage/bin
    mkdir /dev/shm/stage/peers
    mount --rbind "$peers" /dev/shm/stage/peers
    mount --rbind /dev/shm/stage /mnt
    mount -t tmpfs none /dev/shm
    mount -t tmpfs none /tmp
    # An installation works only at its own path, which may lead through a closed home directory.
    closed=$peers
    until as_nobody test -e "$closed/" || [ -z "${closed%/*}" ]; do closed=${closed%/*}; done
    mount -t tmpfs none "$closed"
    mkdir -p "$peers"
    mount --rbind /mnt/peers "$peers"
    cd /mnt/bin || exit
    export PATH="/mnt/bin:$0/bin:$peers/apptainer/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    export HOME=/tmp TMPDIR=/tmp
}

# Makes /mnt/image, which takes its programs from the host's /usr.
make_image() {
    for name in usr etc mnt proc sys dev tmp var/tmp home; do mkdir -p "/mnt/image/$name"; done
    for name in bin lib lib64 sbin; do ln -s "usr/$name" "/mnt/image/$name"; done
    for name in passwd group hosts resolv.conf localtime; do touch "/mnt/image/etc/$name"; done
}

# Names this host `near`, and joins it by a veth to `far`, which shares only its programs.
# /mnt/bin/ssh runs a command there with a new environment, as the real one would.
make_far_host() {
    printf '127.0.0.1 localhost\n192.0.2.1 near\n192.0.2.2 far\n' >/mnt/hosts
    mount --bind /mnt/hosts /etc/hosts
    hostname near
    touch /mnt/far
    unshare --net=/mnt/far true
    ip link add eth0 type veth peer name eth0 netns /mnt/far
    ip address add 192.0.2.1/24 dev eth0
    ip link set eth0 up
    nsenter --net=/mnt/far sh -ec 'ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up; ip link set lo up'
    # The kernel reports the carrier up to a second late.
    until ip link show eth0 | grep -q 'state UP'; do sleep 0.02; done
    until nsenter --net=/mnt/far ip link show eth0 | grep -q 'state UP'; do sleep 0.02; done
    cat >/mnt/bin/ssh <<'END'
#!/bin/sh
while [ "$1" != far ]; do shift; done
shift
exec env -i PATH="$PATH" HOME=/tmp nsenter --net=/mnt/far unshare --uts --ipc --mount sh -ec "
    hostname far; mount -t tmpfs none /tmp; mount -t tmpfs none /dev/shm; $*"
END
    chmod +x /mnt/bin/ssh
}
