#include <algorithm>

#include "roles.hpp"
#include <troupe/engine/stages/stage_work.hpp>
#include <troupe/io/hash.hpp>

namespace troupe::simulation {
namespace {

struct State {
  std::int64_t picks = 0, hash = 0;
  std::vector<std::int64_t> observed;

  TROUPE_WIRE(picks, hash, observed)
};

/// Its picks depend on every result that it has observed, and on their order.
class Curriculum final : public Source {
 public:
  explicit Curriculum(std::int64_t rows) : rows_(rows) {}

  Pick next(std::int64_t index) override {
    require(index == state_.picks++, "a source is asked for each pick once, in order");
    return {.row = static_cast<std::int64_t>(random_bits({state_.hash, index}) % rows_)};
  }

  void observe(const TaskResult& result) override {
    require(result.index < state_.picks && std::ranges::count(state_.observed, result.index) == 0,
            "a source observes each result once");
    state_.observed.push_back(result.index);
    for (const double reward : result.rewards)
      state_.hash = static_cast<std::int64_t>(random_bits({state_.hash, result.row, std::llround(reward)}));
  }

  std::string save() const override { return wire::encode(state_); }
  void restore(std::string_view saved) override { state_ = wire::decode<State>(saved); }

 private:
  std::int64_t rows_;
  State state_;
};

class StandInModel final : public StageModel {
 public:
  std::vector<std::vector<float>> logprobs(const Group& group) override {
    std::vector<std::vector<float>> all;
    all.reserve(group.samples.size());
    for (const Trajectory& sample : group.samples) all.emplace_back(sample.tokens.size(), -1);
    return all;
  }
  std::vector<double> scores(const Group& group) override { return std::vector<double>(group.samples.size(), 1); }
};

/// It adds to a column, so that a second pass would show.
void shape(Group& group) {
  for (Trajectory& sample : group.samples) {
    sample.token_advantages.resize(sample.tokens.size());
    sample.token_advantages.front() += 1;
  }
  if (!group.task.held_out && random_uniform({group.task.epoch, group.task.row}) < 0.15) group.dropped = "unwanted";
}

}  // namespace

CalledRole::CalledRole(Head& head, Process& own, const Failed& identity)
    : WorkerRole(head, own, identity),
      spec_(run_.roles.at(identity.role)),
      model_(run_.config),
      source_([this] { return std::make_unique<Curriculum>(run_.scenario.rows); }) {
  world_.send(*this, head_, [this] { head_.join({identity_.role, identity_.rank, identity_.incarnation}, *this); });
  if (spec_.model.empty()) {
    report_ready();
    return;
  }
  pull({channel_of(run_.roles, spec_.name)}, model_, [this](std::int64_t /*version*/) {
    require(model_.whole() == Run::weights_of(spec_), "a stage has its own model");
    report_ready();
  });
}

void CalledRole::report_ready() {
  world_.send_and_repeat(*this, head_,
                         [this] { head_.handle(Ready{identity_.role, identity_.rank, identity_.incarnation}); });
}

void CalledRole::handle(Call call) {
  if (spec_.kind == RoleKind::reward) return reward(std::move(std::get<Group>(call)));
  busy_until_ = std::max(busy_until_, world_.now()) + run_.scenario.call_seconds;
  world_.timer(*this, busy_until_ - world_.now(), [this, call = std::move(call)] {
    if (hangs_ || (halted_ && spec_.kind != RoleKind::listener)) return;
    answer(call);
    world_.send(*this, head_,
                [this] { head_.handle(Answered{identity_.role, identity_.rank, identity_.incarnation}); });
  });
}

void CalledRole::answer(const Call& call) {
  const auto post = [this](Coordinator::Message message) {
    world_.post(*this, head_, [this, message = std::move(message)] { head_.handle(message); });
  };
  if (const auto* picks = std::get_if<PickCall>(&call)) post(source_.answer(*picks));
  if (const auto* line = std::get_if<RunEvent>(&call)) run_.last_heard = std::max(run_.last_heard, line->step);
  const auto* group = std::get_if<Group>(&call);
  if (group == nullptr) return;
  StandInModel model;
  post(run_stage([&](Group& own) { spec_.is_built_in ? run_built_in_stage(spec_, model, own) : shape(own); }, *group));
}

void CalledRole::reward(Group group) {
  // A reward that never returns.
  if (run_.scenario.loses_groups && world_.unreliable && world_.chance(0.02)) {
    head_.has_lost_group = true;
    return;
  }
  for (Trajectory& sample : group.samples) sample.reward = sample.tokens.back() % 2;
  world_.post(*this, head_, [this, scored = std::move(group)] { head_.handle(scored); });
}

}  // namespace troupe::simulation
