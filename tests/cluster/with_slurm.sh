#!/usr/bin/env bash
# Runs a command beside a real SLURM of one node, with accounting: tests/cluster/with_slurm.sh pytest tests/cluster
#
# It needs root, and Debian's slurm-wlm, slurmdbd, munge, mariadb-server and iproute2. The services have a loopback
# network and a process table of their own, so nothing else can reach them, and they end with the command.
set -euo pipefail
if [[ $$ != 1 ]]; then
    exec unshare --net --uts --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi
ip link set lo up
ip address add 127.0.0.2/32 dev lo  # with 127.0.0.1 alone, the resolver takes the machine to have no IPv4
hostname localhost
home=$(mktemp -d)
trap 'rm -rf "$home"' EXIT
chmod 755 "$home"
export SLURM_CONF=$home/slurm.conf PMH_TEST_CLUSTER=1

wait_for() {
    for _ in {1..120}; do
        "$@" &>/dev/null && return
        sleep 0.5
    done
    tail "$home"/*.log >&2
    return 1
}

# The node claims four CPUs and a GPU, whatever the machine has. Nothing is computed on that GPU.
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$home/munge.socket
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
AccountingStorageType=accounting_storage/slurmdbd
AccountingStoragePass=$home/munge.socket
MailProg=/bin/true
KillWait=5
GresTypes=gpu
NodeName=localhost CPUs=4 Gres=gpu:1
PartitionName=main Nodes=localhost Default=YES
END
mknod "$home/gpu0" c 1 3
echo "Name=gpu File=$home/gpu0" >"$home/gres.conf"
install -m 600 /dev/stdin "$home/slurmdbd.conf" <<END
DbdHost=localhost
SlurmUser=root
AuthInfo=socket=$home/munge.socket
PidFile=$home/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
END

mungekey --keyfile "$home/munge.key"
munged --foreground --force --key-file "$home/munge.key" --socket "$home/munge.socket" --pid-file "$home/munge.pid" \
    --seed-file "$home/munge.seed" &>"$home/munge.log" &
mariadb-install-db --no-defaults --user=root --datadir="$home/database" &>"$home/database.log"
mariadbd --no-defaults --user=root --datadir="$home/database" --socket="$home/database.socket" --skip-grant-tables \
    &>>"$home/database.log" &
wait_for mariadb-admin --no-defaults --socket="$home/database.socket" ping
slurmdbd -D &>"$home/slurmdbd.log" &
wait_for sacctmgr list cluster
slurmctld -D &>"$home/slurmctld.log" &
slurmd -D &>"$home/slurmd.log" &
wait_for srun --immediate=1 true
"$@"
