#include "roles.hpp"
#include <troupe/engine/config/derived.hpp>

namespace troupe::simulation {
namespace {

Scheduler::Options options_of(const Scenario& scenario) {
  const RunConfig& config = scenario.config;
  return {.cache = {(pages_for(config.rollout.max_new_tokens) + 1) * (config.rollout.max_sequences + 1)},
          .max_sequences = config.rollout.max_sequences,
          .partial_rollout = config.sync.partial_rollout,
          .deterministic = config.run.deterministic,
          .steps_before_held_out = staleness_in_use(config) + 1,
          .max_episodes = scenario.episodes_at_once,
          .updates_in_place = config.rollout.update_in_place == true};
}

}  // namespace

SamplerRole::SamplerRole(Head& head, Process& own, const Failed& identity)
    : WorkerRole(head, own, identity),
      scheduler_(options_of(run_.scenario)),
      serving_(run_.config),
      shadow_(run_.config) {
  world_.post(*this, head_, [this] { head_.join({"rollout", identity_.rank, identity_.incarnation}, *this); });
}

void SamplerRole::handle(const Message& message) {
  mailbox_.push_back(message);
  work();
}

void SamplerRole::work() {
  if (busy_ || halted_) return;
  for (auto& message : std::exchange(mailbox_, {})) {
    if (auto* task = std::get_if<Task>(&message)) scheduler_.submit(std::move(*task));
    if (auto* call = std::get_if<Generate>(&message)) scheduler_.submit(std::move(*call));
    if (const auto* forget = std::get_if<Forget>(&message)) scheduler_.forget(*forget);
    if (const auto* cancel = std::get_if<Cancel>(&message)) {
      scheduler_.cancel(cancel->task);
      if (head_.gateway != nullptr) tell_gateway(Hosting{cancel->task, /*has_ended=*/true});
    }
    if (const auto* published = std::get_if<Published>(&message)) scheduler_.published(published->version);
  }
  // A task that comes twice is sampled twice.
  require(scheduler_.groups() <= 3 * run_.max_prompts_in_flight() + 3, "a sampler's queue is bounded");
  if (const auto version = std::exchange(arrived_, std::nullopt)) scheduler_.arrived(*version);
  const bool is_in_place = run_.config.rollout.update_in_place == true;
  if (const auto version = scheduler_.shadow(); version && scheduler_.can_swap()) {
    if (held_version_ < 0) {
      world_.post(*this, head_, [this] { head_.handle(Ready{"rollout", identity_.rank, identity_.incarnation}); });
    }
    run_.result.steps_back += *version < std::exchange(held_version_, *version) ? 1 : 0;
    if (!is_in_place) std::swap(serving_, shadow_);
    scheduler_.swapped(*version);
    run_.check(*version, serving_.whole());
  }
  if (const auto want = scheduler_.next_pull()) {
    pull({Channel::sampler, want->newer_than, want->oldest}, is_in_place ? serving_ : shadow_,
         [this](std::int64_t version) {
           arrived_ = version;
           work();
         });
  }
  for (const std::int64_t task : scheduler_.host()) tell_gateway(Hosting{task});
  Scheduler::Step step = scheduler_.next_step();
  if (step.tokens.empty()) return;
  busy_ = true;
  world_.timer(*this, run_.scenario.decode_seconds, [this, step = std::move(step)] {
    busy_ = false;
    draw(step);
    work();
  });
}

void SamplerRole::tell_gateway(const std::variant<Hosting, Generated>& message) {
  world_.send(*this, head_,
              [this, message] { std::visit([&](const auto& content) { head_.gateway->handle(content); }, message); });
}

void SamplerRole::draw(const Scheduler::Step& step) {
  const Weights weights = serving_.whole();
  for (const auto& [group, first, count, call, prompt] : step.draws) {
    if (call != nullptr) {
      Trajectory& said = call->answer.completion;
      said.tokens.push_back(Run::call_token(weights, call->order.seed, said.tokens.size()));
      said.versions.push_back(scheduler_.version());
      said.logprobs.push_back(0);
      if (std::ssize(said.tokens) == call->order.sampling.max_tokens) said.stop = Stop::length;
      continue;
    }
    for (std::size_t i = first; i < first + count; ++i) {
      Trajectory& sample = group->samples[i];
      sample.tokens.push_back(Run::token(weights, group->task, i, sample.tokens.size()));
      sample.versions.push_back(scheduler_.version());
      sample.logprobs.push_back(0);
      sample.loss_mask.push_back(1);
      if (sample.tokens.size() == run_.length(group->task, i)) sample.stop = Stop::end_token;
    }
  }
  world_.send(*this, head_, [this] { head_.handle(Pulse{1}); });
  for (const Generated& answer : scheduler_.collect_calls()) tell_gateway(answer);
  for (Group& group : scheduler_.collect()) {
    world_.post(*this, head_, [this, sampled = std::move(group)] { head_.handle(sampled); });
  }
}

}  // namespace troupe::simulation
