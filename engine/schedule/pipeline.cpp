#include <algorithm>
#include <limits>

#include <troupe/engine/schedule/pipeline.hpp>

namespace troupe {
namespace {

constexpr int max_tries = 3;
// A stage's worker has the next group at hand when it finishes one.
constexpr std::int64_t groups_per_worker = 2;

std::string describe(const Task& task) {
  return fmt::format("{} row {} of step {}", task.held_out ? "held-out" : "training", task.row, task.step);
}

}  // namespace

Pipeline::Pipeline(const RunConfig& config, const RoleTable& roles, Post post)
    : config_(config), post_(std::move(post)) {
  for (const RoleSpec& role : roles) {
    if (role.kind == RoleKind::sampler || role.kind == RoleKind::reward || role.kind == RoleKind::stage)
      stations_.push_back({role});
  }
}

Pipeline::Station* Pipeline::find(const std::string& role) {
  const auto found = std::ranges::find(stations_, role,
                                       [](const Station& station) -> const std::string& { return station.role.name; });
  return found == stations_.end() ? nullptr : &*found;
}

void Pipeline::add_worker(const std::string& role, std::int64_t rank) {
  if (Station* station = find(role)) station->workers.add(rank);
}

void Pipeline::remove_worker(const std::string& role, std::int64_t rank) {
  Station* station = find(role);
  if (station == nullptr) return;
  for (auto& [index, entry] : entries_) {
    if (entry.worker != rank || &stations_[entry.station] != station) continue;
    recall(entry);
    station->waiting.emplace(entry.start.task.step, index);
  }
  station->workers.remove(rank);
}

void Pipeline::add(Group group) {
  Entry& entry = entries_[group.task.index];
  entry.start = group;
  entry.group = std::move(group);
  move_on(entry, 0);
}

void Pipeline::move_on(Entry& entry, std::size_t station) {
  const Task& task = entry.start.task;
  for (; station < stations_.size() && entry.group.dropped.empty(); ++station) {
    const RoleSpec& role = stations_[station].role;
    if (role.kind == RoleKind::sampler ? !entry.group.samples.empty() : !takes(role, task)) continue;
    entry.station = station;
    stations_[station].waiting.emplace(task.step, task.index);
    return;
  }
  finished_.push_back(std::move(entry.group));
  entries_.erase(std::int64_t{task.index});
}

void Pipeline::issue(Entry& entry, std::int64_t worker, double now) {
  Station& station = stations_[entry.station];
  station.workers.count(worker, entry.start.task, 1);
  entry.worker = worker;
  entry.issued = now;
  entry.id = entry.group.task.id = next_id_++;
  index_of_id_[entry.id] = entry.start.task.index;
  if (station.role.kind == RoleKind::sampler) return post_(station.role.name, worker, entry.group.task);
  // The reward's actor is never replaced, so nobody needs a copy of what it holds.
  post_(station.role.name, worker, station.role.kind == RoleKind::reward ? std::move(entry.group) : Group(entry.group));
}

void Pipeline::dispatch(double now, bool is_training_over) {
  const bool apart = !config_.cluster.colocate && !is_training_over;
  for (Station& station : stations_) {
    // The reward's own pools bound what it works on at once.
    const std::int64_t most =
        station.role.kind == RoleKind::stage ? groups_per_worker : std::numeric_limits<std::int64_t>::max();
    for (; !station.waiting.empty(); station.waiting.erase(station.waiting.begin())) {
      Entry& entry = entries_.at(station.waiting.begin()->second);
      const auto worker = station.role.kind == RoleKind::sampler
                              ? station.workers.sampler_for(entry.start.task, config_, apart, entry.slow_sampler)
                              : station.workers.idlest(most);
      if (!worker) break;
      issue(entry, *worker, now);
    }
  }
}

void Pipeline::recall(Entry& entry) {
  index_of_id_.erase(entry.id);
  stations_[entry.station].workers.count(std::exchange(entry.worker, std::nullopt).value_or(0), entry.start.task, -1);
}

void Pipeline::receive(Group group) {
  const auto found = index_of_id_.find(group.task.id);
  if (found == index_of_id_.end()) return;
  Entry& entry = entries_.at(found->second);
  recall(entry);
  entry.group = std::move(group);
  move_on(entry, entry.station + 1);
}

void Pipeline::await_step(std::int64_t step, double now) {
  step_ = step;
  step_started_ = now;
}

bool Pipeline::is_awaited(const Entry& entry) const {
  return config_.cluster.colocate || entry.start.task.step <= step_;
}

bool Pipeline::can_be_late(const Entry& entry) const {
  return entry.worker && is_awaited(entry) && stations_[entry.station].role.kind != RoleKind::stage;
}

std::string Pipeline::holder_of(const Entry& entry) const {
  return fmt::format("{} worker {}", stations_[entry.station].role.name, entry.worker.value_or(0));
}

std::string Pipeline::start_over(Entry& entry, std::string_view why) {
  const Task& task = entry.start.task;
  std::string text =
      fmt::format("row {} of step {} {} on {}, and is issued again", task.row, task.step, why, holder_of(entry));
  if (const RoleSpec& role = stations_[entry.station].role; role.kind == RoleKind::sampler) {
    entry.slow_sampler = entry.worker;
    post_(role.name, entry.worker.value_or(0), Cancel{entry.id});
  }
  recall(entry);
  entry.group = entry.start;
  move_on(entry, 0);
  return text;
}

std::vector<std::string> Pipeline::reissue_overdue(double now) {
  std::vector<std::string> texts;
  for (auto& [index, entry] : entries_) {
    if (entry.start.task.held_out || !can_be_late(entry) ||
        now - std::max(entry.issued, step_started_) < config_.rollout.deadline_seconds)
      continue;
    if (++entry.misses == max_tries) {
      throw Error("{} ({}) missed its deadline {} times. If the run is only slow, raise rollout.deadline_seconds",
                  describe(entry.start.task), holder_of(entry), max_tries);
    }
    texts.push_back(start_over(entry, "missed its deadline"));
  }
  return texts;
}

std::vector<std::string> Pipeline::reissue_awaited() {
  std::vector<Entry*> awaited;
  for (auto& [index, entry] : entries_) {
    if (!can_be_late(entry)) continue;
    if (++entry.misses == max_tries) return {};
    awaited.push_back(&entry);
  }
  std::vector<std::string> texts;
  texts.reserve(awaited.size());
  for (Entry* entry : awaited) texts.push_back(start_over(*entry, "has stalled"));
  return texts;
}

std::string Pipeline::waiting_for() const {
  for (const auto& [index, entry] : entries_) {
    if (!is_awaited(entry)) continue;
    const std::string task = describe(entry.start.task);
    if (!entry.worker) return fmt::format("a {} worker for {}", stations_[entry.station].role.name, task);
    return fmt::format("{} ({})", task, holder_of(entry));
  }
  return "";
}

}  // namespace troupe
