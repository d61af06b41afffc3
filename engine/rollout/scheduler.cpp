#include <algorithm>
#include <ranges>

#include <troupe/engine/rollout/scheduler.hpp>

namespace troupe {

Scheduler::Scheduler(const Options& options) : options_(options), pool_(options.cache) {
  ensure(options.max_sequences > 0, "rollout.max_sequences has been worked out");
}

void Scheduler::submit(Task task) {
  ensure((!task.prompt.empty() || options_.max_episodes > 0) && task.samples > 0,
         "a task has a prompt and asks for samples");
  if (!task.exact) published(task.min_version);
  const Queue queue = queue_of(task);
  if (const auto [others, is_first] = waiting_.try_emplace(queue); !is_first)
    return others->second.push_back(std::move(task));
  auto behind = entries_.end();
  while (behind != entries_.begin() && queue_of(std::prev(behind)->group.task) > queue) --behind;
  insert(behind, std::move(task));
}

Scheduler::Queue Scheduler::queue_of(const Task& task) const {
  return {task.step + (task.held_out ? options_.steps_before_held_out : 0), task.held_out, task.min_version,
          task.exact};
}

void Scheduler::insert(Entries::iterator before, Task task) {
  const auto samples = static_cast<std::size_t>(options_.max_episodes > 0 ? 0 : task.samples);
  entries_.insert(before, {{std::move(task), std::vector<Trajectory>(samples)}, std::vector<PageList>(1 + samples)});
}

void Scheduler::hand_on_lead(Entries::iterator entry) {
  if (!std::exchange(entry->leads_queue, false)) return;
  const auto queue = waiting_.find(queue_of(entry->group.task));
  if (queue->second.empty()) {
    waiting_.erase(queue);
    return;
  }
  insert(std::next(entry), std::move(queue->second.front()));
  queue->second.pop_front();
}

std::size_t Scheduler::groups() const {
  std::size_t count = entries_.size();
  for (const auto& [queue, tasks] : waiting_) count += tasks.size();
  return count;
}

void Scheduler::cancel(std::int64_t id) {
  drop([&](const Task& task) { return task.id == id; });
}

void Scheduler::drop(const std::function<bool(const Task&)>& unwanted) {
  for (auto& [queue, tasks] : waiting_) std::erase_if(tasks, unwanted);
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    if (!unwanted(entry->group.task)) {
      ++entry;
      continue;
    }
    hand_on_lead(entry);
    for (PageList& cached : entry->cached) pool_.release(cached);
    for (std::list<Call>* calls : {&entry->calls, &entry->kept}) drop_calls(*calls, [](const Call&) { return true; });
    entry = entries_.erase(entry);
  }
}

double Scheduler::reused_share() const {
  return static_cast<double>(reused_tokens_) / static_cast<double>(std::max<std::int64_t>(prompt_tokens_, 1));
}

void Scheduler::evict(PageList& cached) {
  if (cached.tokens > 0) ++evictions_;
  pool_.release(cached);
}

bool Scheduler::reserve(PageList& target, std::int64_t tokens, const Step& step) {
  const auto lacks = [&] { return !pool_.has_room(target, tokens); };
  bool is_later = true;
  const auto take = [&](PageList& victim) {
    is_later = is_later && &victim != &target;
    if (is_later && lacks()) evict(victim);
  };
  for (auto entry = entries_.rbegin(); entry != entries_.rend() && lacks(); ++entry) {
    // An earlier episode is likely to call again at once, so it keeps its pages while the step has other work.
    for (; (is_later || step.tokens.empty()) && !entry->kept.empty() && lacks(); entry->kept.pop_front())
      evict(entry->kept.front().cached);
    for (Call& call : std::views::reverse(entry->calls)) take(call.cached);
    for (PageList& cached : std::views::reverse(entry->cached)) take(cached);
  }
  if (lacks()) return false;
  pool_.grow(target, tokens);
  return true;
}

std::int64_t Scheduler::fork_of(std::span<const std::int32_t> prompt) const {
  std::int64_t longest = 0;
  const auto compare = [&, start = prompt.first(prompt.size() - 1)](const std::vector<std::int32_t>& other) {
    if (other.data() != prompt.data())
      longest = std::max(longest, std::ranges::mismatch(start, other).in1 - start.begin());
  };
  for (const Entry& entry : entries_) {
    if (options_.max_episodes == 0) compare(entry.group.task.prompt);
    for (const Call& call : entry.calls) compare(call.order.prompt);
    for (const Call& call : entry.kept) compare(call.order.prompt);
  }
  return longest / page_tokens * page_tokens;
}

bool Scheduler::start_prompt(std::span<const std::int32_t> prompt, PageList& cached, const Step& step) {
  cached = pool_.start_prompt(prompt);
  if (!reserve(cached, std::ssize(prompt), step)) {
    pool_.release(cached);
    return false;
  }
  // A snapshot costs a slot and a step, which a few tokens are not worth.
  constexpr std::int64_t min_saving = 64;
  if (const std::int64_t fork = pool_.has_states() ? fork_of(prompt) : 0; fork >= cached.tokens + min_saving)
    cached.fork = fork;
  prompt_tokens_ += std::ssize(prompt);
  reused_tokens_ += cached.tokens;
  return true;
}

bool Scheduler::feed(std::span<const std::int32_t> tokens, PageList& cached, const PageList& prefix, bool decodes,
                     Step& step, std::int64_t& prefill) {
  const std::int64_t decoded = decodes ? 1 : 0;
  const std::int64_t stop = cached.tokens < cached.fork ? cached.fork : std::ssize(tokens);
  const std::int64_t end = std::min(stop, cached.tokens + prefill + decoded);
  if (end == cached.tokens) return end == std::ssize(tokens);
  if (!reserve(cached, std::ssize(tokens), step)) return false;
  prefill -= end - cached.tokens - decoded;

  if (pool_.has_states()) {
    const PageList& before = cached.tokens > 0 ? cached : prefix;
    step.batch.runs.push_back({static_cast<std::int32_t>(step.tokens.size()),
                               static_cast<std::int32_t>(end - cached.tokens), before.latest_slot, cached.slot});
    cached.latest_slot = cached.slot;
  }
  auto& table = step.batch.page_table;
  const auto add_pages = [&](const PageList& part) {
    const PageRun run{static_cast<std::int32_t>(table.size()), static_cast<std::int32_t>(part.tokens)};
    table.insert(table.end(), part.pages.begin(), part.pages.end());
    return run;
  };
  const PageRun shared = prefix.pages.empty() ? PageRun{} : add_pages(prefix);
  for (PageRun own = add_pages(cached); cached.tokens < end; ++cached.tokens) {
    ++own.length;
    step.tokens.push_back(tokens[cached.tokens]);
    step.positions.push_back(shared.length + cached.tokens);
    step.batch.rows.push_back({shared, own});
  }
  return end == std::ssize(tokens);
}

bool Scheduler::schedule(Entry& entry, Step& step, std::int64_t& prefill, std::int64_t& sequences) {
  auto& samples = entry.group.samples;
  const auto draw = [&](std::size_t first, std::size_t count) {
    step.outputs.push_back(std::ssize(step.tokens) - 1);
    step.draws.push_back({&entry.group, first, count, nullptr, entry.started() ? nullptr : &entry.cached.front()});
    sequences -= static_cast<std::int64_t>(count);
  };
  PageList& prompt = entry.cached.front();
  if (prompt.pages.empty() && (prefill == 0 || !start_prompt(entry.group.task.prompt, prompt, step))) return false;
  const std::int64_t old_tokens = prompt.tokens;
  const bool is_whole = feed(entry.group.task.prompt, prompt, {}, false, step, prefill);
  // A layer stores the keys of all of a step's rows before any row attends, so this step can use these pages too.
  pool_.offer(prompt, entry.group.task.prompt, old_tokens);
  if (!is_whole) return false;
  if (!entry.started()) {
    draw(0, samples.size());
    return true;
  }
  // The completions fork from the prompt's state, which is there only after this step.
  if (pool_.has_states() && prompt.tokens > old_tokens) return false;
  for (std::size_t i = 0; i < samples.size() && sequences > 0; ++i) {
    if (samples[i].stop != Stop::none) continue;
    if (!feed(samples[i].tokens, entry.cached[1 + i], prompt, true, step, prefill)) return false;
    draw(i, 1);
  }
  return true;
}

bool Scheduler::may_run(const Entry& entry) const {
  const Task& task = entry.group.task;
  if (version_ < std::max<std::int64_t>(task.min_version, 0)) return false;
  if (task.exact && version_ != task.min_version) return false;
  if (entry.started() || !next_version()) return true;
  return !goes_back() && (task.exact || options_.partial_rollout);
}

bool Scheduler::has_work() const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) { return entry.started() || may_run(entry); });
}

Scheduler::Step Scheduler::next_step() {
  Step step{.batch = {.allows_chunks = !options_.deterministic}};
  if (version_ < 0) return step;
  std::int64_t prefill = options_.prefill_tokens, sequences = options_.max_sequences;
  // A group that may not run has not started. Any pages of its prompt are better spent on those that may.
  for (Entry& entry : entries_) {
    if (!may_run(entry)) pool_.release(entry.cached.front());
  }
  for (auto entry = entries_.begin(); entry != entries_.end() && sequences > 0; ++entry) {
    bool goes_on = !entry->is_hosted || schedule_calls(*entry, step, prefill, sequences);
    if (options_.max_episodes == 0 && may_run(*entry)) {
      hand_on_lead(entry);
      goes_on = schedule(*entry, step, prefill, sequences);
    }
    step.is_held_out.resize(step.tokens.size(), entry->group.task.held_out);
    if (!goes_on) break;
  }
  return step;
}

std::vector<Group> Scheduler::collect() {
  std::vector<Group> complete;
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    bool running = options_.max_episodes > 0;
    for (std::size_t i = 0; i < entry->group.samples.size(); ++i) {
      if (entry->group.samples[i].stop == Stop::none) {
        running = true;
      } else {
        pool_.release(entry->cached[1 + i]);
      }
    }
    if (running) {
      ++entry;
      continue;
    }
    pool_.release(entry->cached.front());
    complete.push_back(std::move(entry->group));
    entry = entries_.erase(entry);
  }
  return complete;
}

void Scheduler::published(std::int64_t version) { newest_ = std::max(newest_, version); }

std::optional<Scheduler::Want> Scheduler::wanted() const {
  for (const Entry& entry : entries_) {
    const Task& task = entry.group.task;
    if (task.exact && task.min_version != version_) return Want{task.min_version - 1, true};
  }
  if (newest_ > version_) return Want{newest_ - 1, options_.deterministic};
  return std::nullopt;
}

std::optional<Scheduler::Want> Scheduler::next_pull() {
  if (pulling_ || shadow_) return std::nullopt;
  const std::optional<Want> want = wanted();
  awaited_.reset();
  if (want && options_.updates_in_place) {
    awaited_ = want->newer_than + 1;
    if (!can_swap()) return std::nullopt;
    awaited_.reset();
    version_ = -1;
  }
  return pulling_ = want;
}

void Scheduler::arrived(std::int64_t version) {
  if (const auto asked = std::exchange(pulling_, std::nullopt); asked && asked->oldest) {
    // Those in between are on offer no more, so nobody waits for their groups.
    drop([&](const Task& task) {
      return task.exact && task.min_version > asked->newer_than && task.min_version < version;
    });
  }
  if (version != version_) shadow_ = version;
}

bool Scheduler::can_swap() const {
  return std::ranges::none_of(entries_, [&](const Entry& entry) {
    const Task& task = entry.group.task;
    // A sample's versions only rise.
    if (goes_back()) return entry.started();
    return task.exact ? task.min_version == version_ : entry.started() && !options_.partial_rollout;
  });
}

void Scheduler::swapped(std::int64_t version) {
  ensure(version == shadow_.value_or(version) && can_swap(), "weights are swapped when nothing holds the old");
  version_ = version;
  shadow_.reset();
  pool_.start_generation();
  for (Entry& entry : entries_) {
    // Half a prompt under the old weights would taint samples that count as drawn wholly by the new.
    for (Call& call : entry.calls) {
      if (options_.recompute_on_swap || (call.answer.completion.tokens.empty() && !call.goes_on))
        pool_.release(call.cached);
    }
    drop_calls(entry.kept, [&](const Call&) { return options_.recompute_on_swap; });
    if (entry.started() && !options_.recompute_on_swap) continue;
    for (PageList& cached : entry.cached) pool_.release(cached);
  }
}

}  // namespace troupe
