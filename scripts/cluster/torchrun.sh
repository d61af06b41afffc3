# shellcheck shell=bash
# torchrun on two hosts made of namespaces. The second has the run file and the secret, but neither model nor run folder.
# shellcheck source=scripts/cluster/common.sh
source "$(dirname "$0")/common.sh"

declare -A addresses=([alpha]=192.0.2.1 [beta]=192.0.2.2)

# boot HOST HIDDEN_FOLDER... runs in the host's new namespaces.
boot() {
  become_host "$1"
  for folder in "${@:2}"; do mount -t tmpfs -o ro tmpfs "$folder"; done
  echo booted
  exec sleep infinity
}
export -f boot

start_host() {
  unshare --net --uts --ipc --mount --pid --fork --mount-proc bash -ec 'boot "$@"' boot "$@" &>"$logs/boot-$1" &
  within 20 "the host $1" grep -qs booted "$logs/boot-$1"
  first_process[$1]=$(pgrep --parent $!)
  connect_host "$1" "${addresses[$1]}"
}

# node HOST NODE_RANK NAME ARGUMENT... runs that host's two tasks of a job.
node() {
  on "$1" torchrun --nnodes=2 --node-rank="$2" --master-addr=alpha --nproc-per-node=2 --no-python \
    "$TROUPE" worker "$work/offline.json" --set "run.dir=$runs/$3" --set "cluster.secret_file=$work/secret" \
    --set trainer.ranks=2 --set rollout.tensor_parallel=2 "${@:4}" &>"$logs/$3-$1"
}

cp -r "$troupe_root"/examples/{offline.json,tiny-model} .
od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >secret
ip link add name switch type bridge
ip link set switch up
name_hosts "${addresses[alpha]} alpha" "${addresses[beta]} beta"
start_host alpha
start_host beta "$runs" "$work/tiny-model"

node beta 1 learning &
second=$!
node alpha 0 learning &
expect_exit 0 300 $!
expect_exit 0 30 $second
expect_learning learning
holds learning events 'any(.event == "joined" and .role == "rollout_follower" and .host == "beta")' ||
  fail "the sampler did not run on the second host"

node beta 1 stopped --set trainer.steps=1000000 &
second=$!
node alpha 0 stopped --set trainer.steps=1000000 &
first=$!
wait_for_step stopped 5
on beta kill -KILL "$(query stopped events 'map(select(.event == "joined" and .role == "rollout")) | last.pid')"
wait_for_step stopped $(($(query stopped metrics length) + 20))
on alpha pkill -TERM --oldest --full torchrun
within 60 "torchrun to end" has_ended $first
within 60 "torchrun to end" has_ended $second
say "stopped: went on after its sampler was killed, and saved step $(expect_saved stopped) when torchrun was ended"
within 10 "the processes to end" no_troupe_is_left
