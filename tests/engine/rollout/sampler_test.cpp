#include <algorithm>
#include <map>
#include <set>

#include <catch2/generators/catch_generators.hpp>

#include "support/models.hpp"
#include "support/specs.hpp"
#include <troupe/engine/rollout/sampler.hpp>
#include <troupe/engine/trajectory/packer.hpp>
#include <troupe/kernels/cpu/cores.hpp>

using namespace troupe;

namespace {

struct Fixture {
  Fixture() { config.rollout.ignore_eos = true; }

  /// With `yes`, it takes a model that has delta layers. Its prefill then has no chunks, so that no bit depends on a
  /// batch.
  void use_hybrid(bool yes) {
    if (!yes) return;
    model.spec = test::small_spec("qwen3_5_text", /*tied=*/true, {{"vocab_size", 12}, {"initializer_range", 0.1}});
    old_weights = test::seeded_weights(model.spec, Layout::decoding, 0);
    new_weights = test::seeded_weights(model.spec, Layout::decoding, 1);
    config.run.deterministic = true;
  }

  CacheSize size(std::int64_t pages) const { return {pages, model.spec.state.recurrent_layers > 0 ? pages / 3 : 0}; }

  Sampler sampler(std::int64_t pages = 200, std::int64_t max_episodes = 0) const {
    Sampler made(model, config, size(pages), max_episodes);
    made.scheduler().swapped(0);
    return made;
  }

  /// Returns the groups by row.
  static std::map<std::int64_t, Group> drain(Sampler& sampler, const Weights& weights) {
    std::map<std::int64_t, Group> groups;
    while (auto complete = sampler.step(weights)) {
      for (Group& group : *complete) groups.emplace(group.task.row, std::move(group));
    }
    return groups;
  }

  Group sample(const Task& task, const Weights& weights) const {
    Sampler fresh = sampler();
    fresh.scheduler().submit(task);
    return drain(fresh, weights).at(task.row);
  }

  /// The largest difference from the trainer's log-probs under `seed`'s weights, for the tokens from `first` on.
  double gap(const Group& group, std::int64_t seed, std::int64_t micro_batch_tokens = 10000,
             std::size_t first = 0) const {
    const Weights weights = test::seeded_weights(model.spec, Layout::plain, seed);
    std::deque pending{group};
    for (Trajectory& sample : pending.front().samples) std::fill_n(sample.loss_mask.begin(), first, 0);
    double largest = 0;
    while (!pending.empty()) {
      const MicroBatch batch = take_micro_batch(pending, micro_batch_tokens);
      const auto scores = score_tokens(weights, batch.forest, batch.targets, {group.task.temperature});
      const auto* logprobs = scores.logprob.const_data_ptr<float>();
      for (std::size_t i = 0; i < batch.targets.tokens.size(); ++i) {
        largest = std::max<double>(largest, std::abs(logprobs[i] - batch.sampled_logprobs[i]));
      }
    }
    return largest;
  }

  Model model = test::tiny_model();
  RunConfig config = completed(test::tiny_run());
  Weights old_weights = test::seeded_weights(model.spec, Layout::decoding, 0);
  Weights new_weights = test::seeded_weights(model.spec, Layout::decoding, 1);
};

}  // namespace

TEST_CASE_METHOD(Fixture, "cached decoding gives the log-probs of the trainer, alone or under a shared prompt") {
  use_hybrid(GENERATE(false, true));
  config.run.deterministic = false;
  config.rollout.top_k = GENERATE(0, 3);
  config.rollout.top_p = GENERATE(1.0, 0.7);
  std::mt19937 random(1);
  // The long prompt is prefilled in several chunks.
  for (const std::size_t length : {1, 16, 37, 600}) {
    const Group group = sample(
        {.samples = 5, .temperature = length % 2 == 0 ? 0.6 : 1.3, .prompt = test::random_tokens(random, length)},
        old_weights);
    CHECK(gap(group, 0) < 1e-5);
    CHECK(gap(group, 0, 1) < 1e-5);
  }
}

TEST_CASE_METHOD(Fixture, "samples do not depend on their batch, the threads, or pages being taken away") {
  use_hybrid(GENERATE(false, true));
  config.rollout.ignore_eos = false;
  config.rollout.max_new_tokens = 40;
  for (unsigned seed = 0; seed < 12; ++seed) {
    std::mt19937 random(seed);
    std::vector<Task> tasks(6);
    for (std::int64_t row = 0; row < 6; ++row) {
      tasks[row] = {.row = row, .samples = 1 + row, .prompt = test::random_tokens(random, 1 + random() % 48)};
    }
    config.rollout.max_sequences = 1 + seed * seed;
    const std::int64_t pages = 6 + 2 * seed;
    use_threads(2);
    Sampler crowded = sampler(pages);
    for (const Task& task : tasks) crowded.scheduler().submit(task);
    const auto together = drain(crowded, old_weights);
    CHECK(crowded.scheduler().pool().free_pages() == pages);
    use_threads(1);
    for (const Task& task : tasks)
      CHECK(wire::encode(together.at(task.row)) == wire::encode(sample(task, old_weights)));
  }
}

TEST_CASE_METHOD(Fixture, "prompts that begin alike are computed once, as far as they fill pages") {
  use_hybrid(GENERATE(false, true));
  config.run.deterministic = false;
  std::mt19937 random(1);
  const auto system_prompt = test::random_tokens(random, 200);
  Sampler running = sampler();
  for (std::int64_t row = 0; row < 5; ++row) {
    Task task{.row = row, .samples = 2, .prompt = system_prompt};
    task.prompt.resize(208, static_cast<std::int32_t>(row));
    running.scheduler().submit(task);
  }
  for (int i = 0; i < 4; ++i) running.step(old_weights);
  // Twelve pages are shared. Each prompt has one more, and so has each completion.
  CHECK(running.scheduler().pool().free_pages() == 200 - 12 - 5 - 10);
  for (const auto& [row, group] : drain(running, old_weights)) CHECK(gap(group, 0) < 1e-5);
  CHECK(running.scheduler().reused_share() == 4.0 * 192 / (5 * 208));
}

TEST_CASE_METHOD(Fixture, "under any swaps, evictions and cancellations, shared pages change no sample") {
  use_hybrid(GENERATE(false, true));
  config.rollout.max_new_tokens = 20;
  double reused = 0;
  for (unsigned seed = 0; seed < 25; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int end) { return std::uniform_int_distribution<std::int64_t>(0, end - 1)(random); };
    config.rollout.max_sequences = 1 + below(24);
    const std::int64_t pages = 14 + below(40);
    Sampler running = sampler(pages);
    Scheduler& scheduler = running.scheduler();
    const auto weights_of = [&](std::int64_t version) { return version % 2 == 0 ? &old_weights : &new_weights; };
    std::vector<std::vector<std::int32_t>> prompts{test::random_tokens(random, 180)};
    for (std::int64_t row = 0; row < 16 || scheduler.has_work();) {
      if (row < 16 && below(4) == 0) {
        // It leaves an earlier prompt at a random place, or is all or the start of that.
        auto prompt = prompts[random() % prompts.size()];
        prompt.resize(below(2) == 0 ? 16 * (1 + below(11)) : 1 + below(180), static_cast<std::int32_t>(below(8)));
        if (below(2) == 0) prompt[random() % prompt.size()] = 9;
        scheduler.submit({.id = row, .step = below(3), .row = row, .samples = 1 + below(3), .prompt = prompt});
        prompts.push_back(prompt);
        ++row;
      }
      if (below(40) == 0) scheduler.swapped(scheduler.version() + 1);
      if (below(40) == 0) scheduler.cancel(below(16));
      for (const Group& group : running.step(*weights_of(scheduler.version())).value_or(std::vector<Group>())) {
        const Trajectory& first = group.samples.front();
        const auto same = std::ranges::count(first.versions, first.versions.front());
        const Trajectory alone = sample(group.task, *weights_of(first.versions.front())).samples.front();
        CHECK(std::equal(first.logprobs.begin(), first.logprobs.begin() + same, alone.logprobs.begin()));
      }
    }
    CHECK(scheduler.pool().free_pages() == pages);
    CHECK(scheduler.pool().free_slots() == size(pages).states);
    reused += scheduler.reused_share() / 25;
  }
  CHECK(reused > (size(200).states > 0 ? 0.02 : 0.1));
}

TEST_CASE("a prompt that began under older weights offers no page, also of those that it fills later") {
  const std::vector<std::int32_t> prompt(40, 1);
  const std::int64_t tokens_before_swap = GENERATE(5, 20);
  PagePool pool({3});
  PageList list = pool.start_prompt(prompt);
  pool.grow(list, 40);
  list.tokens = tokens_before_swap;
  pool.offer(list, prompt, 0);
  pool.start_generation();
  list.tokens = 40;
  pool.offer(list, prompt, tokens_before_swap);
  CHECK(pool.start_prompt(prompt).tokens == 0);
}

TEST_CASE_METHOD(Fixture, "samples differ by index, row, epoch and seed") {
  std::set<std::vector<std::int32_t>> seen;
  for (const Task& base : {Task{}, Task{.row = 1}, Task{.epoch = 1}}) {
    for (config.run.seed = 0; config.run.seed < 2; ++config.run.seed) {
      const Group group = sample({.epoch = base.epoch, .row = base.row, .samples = 8, .prompt = {1, 2}}, old_weights);
      for (const Trajectory& drawn : group.samples) seen.insert(drawn.tokens);
    }
  }
  CHECK(seen.size() == 48);
}

TEST_CASE_METHOD(Fixture, "weights change after 10 of 16 tokens, and the sequence goes on") {
  use_hybrid(GENERATE(false, true));
  config.sync.recompute_kv_cache = GENERATE(false, true);
  const Task task{.samples = 3, .prompt = {1, 2, 3}};
  Sampler running = sampler();
  running.scheduler().submit(task);
  for (int i = 0; i < 10; ++i) running.step(old_weights);
  running.scheduler().arrived(1);
  REQUIRE(running.scheduler().can_swap());
  running.scheduler().swapped(1);
  const Group group = drain(running, new_weights).at(0), undisturbed = sample(task, old_weights);

  std::vector<std::int64_t> versions(10, 0);
  versions.resize(16, 1);
  for (std::size_t i = 0; i < 3; ++i) {
    CHECK(group.samples[i].versions == versions);
    CHECK(std::equal(&group.samples[i].logprobs[0], &group.samples[i].logprobs[10],
                     undisturbed.samples[i].logprobs.begin()));
  }
  CHECK((gap(group, 1, 10000, 10) < 1e-5) == config.sync.recompute_kv_cache);

  // The same prompt again: nothing of the old weights is left in the cache.
  running.scheduler().submit(task);
  CHECK(drain(running, new_weights).at(0).samples[0].logprobs == sample(task, new_weights).samples[0].logprobs);
}

TEST_CASE_METHOD(Fixture, "without partial rollouts a pending swap starts nothing new and waits for what runs") {
  config.sync.partial_rollout = false;
  Sampler running = sampler();
  running.scheduler().submit({.row = 0, .prompt = {1}});
  running.step(old_weights);
  running.scheduler().arrived(1);
  running.scheduler().submit({.row = 1, .prompt = {1}});
  CHECK_FALSE(running.scheduler().can_swap());
  CHECK(drain(running, old_weights).size() == 1);
  running.scheduler().swapped(1);
  CHECK(drain(running, new_weights).at(1).samples[0].versions == std::vector<std::int64_t>(16, 1));
}

TEST_CASE_METHOD(Fixture, "a task waits for its version, a held-out one keeps it, and a cancelled one is gone") {
  Sampler running = sampler();
  running.scheduler().submit({.id = 1, .row = 1, .min_version = 1, .prompt = {1}});
  CHECK_FALSE(running.step(old_weights));
  running.scheduler().submit({.id = 2, .held_out = true, .row = 2, .exact = true, .prompt = {1}});
  running.scheduler().submit({.id = 3, .row = 3, .samples = 2, .prompt = {1}});
  CHECK_FALSE(running.scheduler().can_swap());
  for (int i = 0; i < 3; ++i) running.step(old_weights);
  running.scheduler().cancel(3);
  CHECK(drain(running, old_weights).size() == 1);
  CHECK(running.scheduler().pool().free_pages() == 200);
  running.scheduler().swapped(1);
  CHECK(drain(running, new_weights).contains(1));
}

TEST_CASE_METHOD(Fixture, "a task for an older version gets that, once the samples that have started are done") {
  Sampler running = sampler();
  Scheduler& scheduler = running.scheduler();
  scheduler.swapped(3);
  scheduler.submit({.id = 1, .step = 4, .row = 1, .prompt = {1}});
  running.step(new_weights);
  const Task older{.id = 2, .step = 2, .row = 2, .min_version = 1, .exact = true, .prompt = {1}};
  scheduler.submit(older);
  const auto want = scheduler.next_pull().value_or(Scheduler::Want{});
  CHECK((want.newer_than == 0 && want.oldest));
  scheduler.arrived(1);
  scheduler.submit({.id = 3, .step = 5, .row = 3, .min_version = 3, .prompt = {1}});
  CHECK_FALSE(scheduler.can_swap());
  CHECK(drain(running, new_weights).size() == 1);
  scheduler.swapped(1);
  CHECK(drain(running, old_weights).at(2).samples[0].logprobs ==
        sample({.row = 2, .prompt = {1}}, old_weights).samples[0].logprobs);
  CHECK(scheduler.next_pull().value_or(Scheduler::Want{}).newer_than == 2);
}

TEST_CASE_METHOD(Fixture, "a sample stops at any end token, at a stop string across tokens, or at the limit") {
  config.rollout.ignore_eos = false;
  config.rollout.max_new_tokens = 8;
  config.rollout.stop = {"12", "7=", "33"};
  model.end_tokens = {11, 4};
  std::map<Stop, int> stops;
  const Group group = sample({.samples = 200, .prompt = {11, 4}}, old_weights);
  for (const Trajectory& drawn : group.samples) {
    ++stops[drawn.stop];
    const std::string whole = model.tokenizer.decode(drawn.tokens, true);
    const bool ended = drawn.tokens.back() == 11 || drawn.tokens.back() == 4;
    CHECK(ended == (drawn.stop == Stop::end_token));
    CHECK(drawn.loss_mask.back() == 1);
    const auto first_stop = std::min({whole.find("12"), whole.find("7="), whole.find("33"), whole.find('4')});
    CHECK(drawn.text == whole.substr(0, first_stop));
    if (drawn.stop == Stop::stop_string) CHECK(first_stop + 2 == whole.size());
    if (drawn.stop == Stop::length) CHECK(drawn.tokens.size() == 8);
  }
  CHECK(stops.size() == 3);
}

TEST_CASE_METHOD(Fixture, "however episodes branch and whatever pages they lose, a call draws what it would alone") {
  use_hybrid(GENERATE(false, true));
  const auto answers_of = [&](Sampler& own) {
    own.step(old_weights);
    return own.scheduler().collect_calls();
  };
  double reused = 0;
  for (unsigned seed = 0; seed < 12; ++seed) {
    std::mt19937 random(seed);
    config.rollout.max_sequences = 1 + seed;
    const std::int64_t pages = seed % 2 == 0 ? 400 : 20 + seed;
    Sampler running = sampler(pages, 4);
    Scheduler& scheduler = running.scheduler();
    for (std::int64_t id = 0; id < 3; ++id) scheduler.submit({.id = id, .samples = 2});
    REQUIRE(scheduler.host() == std::vector<std::int64_t>{0, 1});
    std::vector<Generate> calls;
    const auto ask = [&](std::int64_t episode, std::vector<std::int32_t> prompt) {
      std::ranges::copy(test::random_tokens(random, 1 + random() % 30), std::back_inserter(prompt));
      const Sampling sampling{.max_tokens = 1 + static_cast<std::int64_t>(random() % 9), .ignore_eos = true};
      scheduler.submit(
          calls.emplace_back(Generate{episode / 2, episode, std::ssize(calls), prompt, sampling, std::ssize(calls)}));
    };
    const auto opening = test::random_tokens(random, 70);
    for (std::int64_t episode = 0; episode < 4; ++episode) ask(episode, opening);
    for (std::size_t answered = 0; answered < calls.size();) {
      for (const Generated& answer : answers_of(running)) {
        ++answered;
        Generate call = calls[answer.call];
        Sampler alone = sampler(200, 1);
        alone.scheduler().submit({.id = call.task});
        alone.scheduler().host();
        alone.scheduler().submit(call);
        drain(alone, old_weights);
        CHECK(wire::encode(alone.scheduler().collect_calls().at(0).completion) == wire::encode(answer.completion));
        CHECK(gap({{.prompt = call.prompt}, {answer.completion}}, 0) < 1e-4);
        if (random() % 3 > 0) std::ranges::copy(answer.completion.tokens, std::back_inserter(call.prompt));
        if (call.prompt.size() < 200) ask(call.episode, call.prompt);
      }
    }
    reused += scheduler.reused_share() / 12;
    scheduler.forget({0, 0});
    for (std::int64_t id = 0; id < 2; ++id) scheduler.cancel(id);
    CHECK(scheduler.host() == std::vector<std::int64_t>{2});
    CHECK(scheduler.pool().free_pages() == pages);
    CHECK(scheduler.pool().free_slots() == size(pages).states);
  }
  CHECK(reused > 0.4);
}

// In quadratic time this would outlast the test's time limit.
TEST_CASE("a scheduler serves any number of waiting tasks in their order") {
  constexpr std::int64_t count = 400'000;
  Scheduler scheduler({.cache = {4}, .max_sequences = 1});
  scheduler.swapped(0);
  for (std::int64_t id = 0; id < count; ++id) scheduler.submit({.id = id, .prompt = {1}});
  scheduler.cancel(0);
  std::int64_t next = 1;
  while (scheduler.has_work()) {
    Trajectory& sample = scheduler.next_step().draws.at(0).group->samples[0];
    sample = {.tokens = {1}, .stop = Stop::end_token};
    for (const Group& group : scheduler.collect()) next += group.task.id == next ? 1 : 0;
  }
  CHECK(next == count);
}
