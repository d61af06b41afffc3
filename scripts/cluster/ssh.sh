# shellcheck shell=bash
# troupe launch on three hosts made of namespaces, each with a real sshd. This namespace holds only their bridge.
# shellcheck source=scripts/cluster/common.sh
source "$(dirname "$0")/common.sh"

declare -A addresses=([alpha]=192.0.2.1 [beta]=192.0.2.2 [gamma]=192.0.2.3)
run_file=$troupe_root/examples/offline.json

write_ssh_files() {
  ssh-keygen -q -t ed25519 -N '' -f host_key
  ssh-keygen -q -t ed25519 -N '' -f user_key
  echo "alpha,beta,gamma $(<host_key.pub)" >known_hosts
  cat >sshd_config <<EOF
HostKey $work/host_key
AuthorizedKeysFile $work/user_key.pub
AuthenticationMethods publickey
StrictModes no
UsePAM yes
PermitUserRC no
SetEnv HOME=$work
PidFile none
EOF
  cat >ssh_config <<EOF
BatchMode yes
IdentityFile $work/user_key
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile $work/known_hosts
EOF
}

# boot HOST HIDDEN_FOLDER... runs in the host's new namespaces.
boot() {
  become_host "$1"
  for folder in "${@:2}"; do mount -t tmpfs -o ro tmpfs "$folder"; done
  mkdir /run/sshd
  exec "$(command -v sshd)" -D -e -f "$PWD/sshd_config"
}
export -f boot

# start_host HOST HIDDEN_FOLDER...
start_host() {
  unshare --net --uts --ipc --mount --pid --fork --mount-proc bash -ec 'boot "$@"' boot "$@" &>"$logs/sshd-$1" &
  within 20 "sshd on $1" grep -qs "Server listening" "$logs/sshd-$1"
  first_process[$1]=$(pgrep --parent $!)
  connect_host "$1" "${addresses[$1]}"
}

# launch NAME STEPS ARGUMENT... starts a job from alpha in the background, as $job.
launch() {
  on alpha "$TROUPE" launch "$run_file" --set "run.dir=$runs/$1" --set "trainer.steps=$2" \
    --set trainer.ranks=2 --set rollout.workers=3 --set 'cluster.hosts=["alpha", "beta", "gamma"]' \
    --set "cluster.ssh=[\"ssh\", \"-F\", \"$work/ssh_config\"]" "${@:3}" &>"$logs/$1" &
  job=$!
}

# check_learning NAME ARGUMENT...
check_learning() {
  launch "$1" 30 "${@:2}"
  expect_exit 0 180 "$job"
  expect_learning "$1"
  holds "$1" events 'map(.host) | unique == ["alpha", "beta", "gamma"]' || fail "$1 did not use all three hosts"
  expect_transports "$1"
  within 10 "the workers to end" no_troupe_is_left
}

# check_loopback_is_refused NAME ARGUMENT...
check_loopback_is_refused() {
  local start
  start=$(now)
  launch "$1" 30 "${@:2}"
  expect_exit 2 10 "$job"
  expect_output "$1" "one of: .*eth0 \(${addresses[alpha]}\)"
  say "$1: exit 2 after $(since "$start"): $(tail -n 1 "$logs/$1")"
}

check_joining_and_kill() {
  local start joiner
  launch joined 1000000
  wait_for_step joined 3

  jq --compact-output '.secret |= gsub("."; "0")' "$runs/joined/invitation.json" >wrong.json
  on beta "$TROUPE" worker "$run_file" --invitation "$work/wrong.json" &>"$logs/stranger" &
  expect_exit 1 30 $!
  expect_output stranger "does not share this secret"
  say "wrong secret: exit 1: $(tail -n 1 "$logs/stranger")"

  start=$(now)
  cp "$runs/joined/invitation.json" copied.json
  on gamma "$TROUPE" worker "$run_file" --invitation "$work/copied.json" &>"$logs/joiner" &
  joiner='map(select(.role == "rollout" and .rank == 3 and .host == "gamma"))'
  within 60 "the new worker to sample" holds joined events "$joiner"' | any(.event == "first_token")'
  say "a worker joined from gamma and sampled after $(since "$start"), with" \
    "$(query joined events "$joiner"' | map(select(.event == "pulled")) | first | "version \(.version) \(.detail)"')"

  start=$(now)
  on alpha kill -KILL "$(query joined events 'map(select(.role == "coordinator")) | first.pid')"
  within 10 "the workers to end" no_troupe_is_left
  say "KILL to the launcher: no process was left on any host after $(since "$start")"
}

check_lost_host() {
  local start
  launch lost 1000000 --set cluster.timeout_seconds=5 --set cluster.join_seconds=20
  wait_for_step lost 3
  start=$(now)
  ip link set dev gamma down
  within 30 "the loss to be noticed" holds lost events 'any(.event == "lost" and .host == "gamma")'
  say "gamma's link down: noticed after $(since "$start")"
  ip link set dev gamma up
  within 60 "a new sampler on gamma" holds lost events 'map(select(.event == "first_token" and .host == "gamma")) | length > 1'
  say "gamma's link up again: it sampled after $(since "$start")"

  start=$(now)
  ip link set dev gamma down
  expect_exit 1 60 "$job"
  say "gamma's link down for good: exit 1 after $(since "$start"): $(tail -n 1 "$logs/lost")"
  [[ $(tail -n 1 "$logs/lost") == *gamma* ]] || fail "the last line does not name gamma"
  within 30 "the workers to end" no_troupe_is_left
  say "gamma's link down for good: no process was left on any host after $(since "$start")"
}

say "$(ssh -V 2>&1)"
write_ssh_files
name_hosts "${addresses[alpha]} alpha" "${addresses[beta]} beta" "${addresses[gamma]} gamma"
ip link add name switch type bridge
ip link set dev switch up
start_host alpha
# Workers need no files: not the model, the run file or the run folder.
start_host beta "$troupe_root/examples" "$runs"
start_host gamma "$troupe_root/examples" "$runs"
on beta test ! -e "$run_file" || fail "beta can see the run file"

check_learning trainers-together
# A host that is listed twice takes two shares, which leaves trainer 0 alone on alpha.
check_learning trainers-apart --set 'cluster.hosts=["alpha", "beta", "beta", "gamma", "gamma"]'
UCX_NET_DEVICES=lo check_loopback_is_refused devices-lo
check_loopback_is_refused interface-lo --set cluster.interface=lo
check_joining_and_kill
check_lost_host
say "the ssh check passed"
