#include <algorithm>

#include <caf/send.hpp>

#include <troupe/actors/role_actor.hpp>
#include <troupe/actors/thread_workers.hpp>

namespace troupe {

void ThreadWorkers::start(const RoleContext& context, const Place& place) {
  Thread& thread = workers_[{place.role, place.rank}];
  thread.place = place;
  RoleContext own = context;
  own.incarnation = thread.incarnation;
  // A program's code may never return, so the job does not count it among the roles that it waits for.
  if (std::ranges::count(own_roles_, place.role, &Role::name) > 0) own.process = context.process->shared_from_this();
  thread.actors = spawn_worker(system_, own, place, own_roles_);
}

void ThreadWorkers::replace(const RoleContext& context, const Failed& failed) {
  Thread& thread = workers_.at({failed.role, failed.rank});
  if (failed.incarnation != thread.incarnation || !context.monitor) return;
  end(thread);
  ++thread.incarnation;
  caf::anon_send(context.monitor, make_event("lost", failed.role, failed.rank, -1, failed.reason));
  const std::int64_t most = context.process->config.cluster.max_restarts;
  if (const auto last = thread.restarts.add(failed, most)) return caf::anon_send(context.coordinator, *last);
  caf::anon_send(context.monitor, make_event("restart", failed.role, failed.rank, -1,
                                             fmt::format("a new thread takes its place ({} of at most {})",
                                                         thread.restarts.count, most)));
  start(context, thread.place);
}

void ThreadWorkers::end(Thread& thread) {
  for (const caf::actor& actor : std::exchange(thread.actors, {}))
    caf::anon_send_exit(actor, caf::exit_reason::user_shutdown);
}

void ThreadWorkers::end_all() {
  for (auto& [name, thread] : workers_) end(thread);
}

}  // namespace troupe
