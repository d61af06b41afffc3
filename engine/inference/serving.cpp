#include <future>
#include <semaphore>
#include <thread>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/gateway/gateway.hpp>
#include <troupe/engine/inference/serving.hpp>
#include <troupe/engine/rollout/kv_budget.hpp>
#include <troupe/engine/rollout/sampler.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {
namespace {

constexpr std::chrono::milliseconds tick{100};

/// Messages for one thread, which sleeps until there are some.
template <class... Messages>
class Mailbox {
 public:
  void post(std::variant<Messages...> message) { inbox_.deliver(std::move(message)); }
  void wake() { bell_.release(); }
  std::vector<std::variant<Messages...>> take(bool waits) {
    std::ignore = bell_.try_acquire_for(waits ? tick : tick.zero());
    return inbox_.take().deliveries;
  }

 private:
  std::counting_semaphore<> bell_{0};
  Inbox<std::variant<Messages...>> inbox_{[this] { wake(); }};
};

using ToSampler = Mailbox<Task, Generate, Forget, Cancel>;
using ToGateway = Mailbox<Hosting, Generated>;

/// All requests go to one episode, so that they go on from the sampled ids as they do in a run. Now and then a new one
/// takes its place, which bounds the memory.
void run_gateway(const Session::Rules& rules, const std::string& key, const ServingHooks& hooks, ToSampler& sampler,
                 ToGateway& own, const std::stop_token& stop) {
  constexpr std::int64_t turns_per_episode = 1024;
  Episodes episodes(INT64_MAX, rules.config.run.seed,
                    [&](std::int64_t /*rank*/, auto order) { sampler.post(std::move(order)); });
  Gateway gateway(rules, episodes, [&] { own.wake(); });
  std::vector<std::int64_t> open;
  for (std::int64_t assigned = 0, started = 0; !stop.stop_requested();) {
    if (assigned == started && (open.empty() || episodes.at(open.back()).turns() >= turns_per_episode)) {
      episodes.assign({{.id = assigned, .row = assigned, .index = assigned}});
      ++assigned;
    }
    for (auto& message : own.take(/*waits=*/true))
      std::visit([&](auto& content) { episodes.receive(std::move(content)); }, message);
    if (const auto episode = episodes.start_next()) {
      gateway.open(open.emplace_back(*episode), key);
      if (started++ == 0) hooks.listening(gateway.url());
    }
    for (const std::string& warning : gateway.take()) hooks.warn(warning);
    const auto closes = [&, newest = open.empty() ? -1 : open.back()](std::int64_t episode) {
      if (episode == newest || gateway.session(episode).is_waiting()) return false;
      gateway.close(episode);
      episodes.end(episode, {});
      return true;
    };
    std::erase_if(open, closes);
    episodes.take_finished();
  }
}

/// Returns whether there was a step to run.
bool run_sampler(Sampler& sampler, const Weights& weights, ToSampler& own, ToGateway& gateway, bool waits) {
  Scheduler& scheduler = sampler.scheduler();
  for (auto& order : own.take(waits)) {
    if (auto* task = std::get_if<Task>(&order)) scheduler.submit(std::move(*task));
    if (auto* call = std::get_if<Generate>(&order)) scheduler.submit(std::move(*call));
    if (const auto* forget = std::get_if<Forget>(&order)) scheduler.forget(*forget);
    if (const auto* cancel = std::get_if<Cancel>(&order)) {
      scheduler.cancel(cancel->task);
      gateway.post(Hosting{cancel->task, /*has_ended=*/true});
    }
  }
  for (const std::int64_t task : scheduler.host()) gateway.post(Hosting{task});
  const bool has_run = sampler.step(weights).has_value();
  for (Generated& answer : scheduler.collect_calls()) gateway.post(std::move(answer));
  return has_run;
}

}  // namespace

void serve(const Model& model, RunConfig config, c10::Device device, const std::string& key,
           const ServingHooks& hooks) {
  Gateway::check(config.gateway);
  const std::int64_t context = context_limit(config, model.spec.context);
  // A call's prompt and its reply share their pages, so only their sum matters.
  config.rollout.max_new_tokens = 1;
  grow_default_cache(model.spec, config, context);
  if (const double needed = kv_sequence_mib(model.spec, config, context);
      config.rollout.kv_cache_mib > 0 && config.rollout.kv_cache_mib < needed) {
    throw InputError(
        "a context of {} tokens needs a KV cache of {} MiB. Raise --kv-cache-mib, or lower --max-context-tokens",
        context, std::ceil(needed));
  }
  const std::unique_ptr<Weights> weights = load_for_decoding(model, config, device);
  size_for_device(model, config, device, context);
  Sampler sampler(model, config, cache_size(model.spec, config, context, /*has_episodes=*/true), INT64_MAX,
                  /*kept_branches=*/config.rollout.max_sequences);
  sampler.record_graphs(std::array<const Parameters*, 1>{weights.get()});
  sampler.scheduler().swapped(0);

  const Dialogue dialogue(model, config.tools.format, today());
  const Session::Rules rules{dialogue, config, context, model.spec.vocabulary, /*is_run=*/false};
  ToSampler to_sampler;
  ToGateway to_gateway;
  std::packaged_task<void(const std::stop_token&)> task(
      [&](const std::stop_token& stop) { run_gateway(rules, key, hooks, to_sampler, to_gateway, stop); });
  std::future<void> ended = task.get_future();
  const std::jthread thread(std::move(task));
  for (bool is_busy = false; !hooks.is_over();) {
    is_busy = run_sampler(sampler, *weights, to_sampler, to_gateway, /*waits=*/!is_busy);
    // Only an exception ends that thread.
    if (ended.wait_for(tick.zero()) == std::future_status::ready) return ended.get();
  }
}

}  // namespace troupe
