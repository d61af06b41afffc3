// This file has the code with which the scheduler hosts episodes and answers their calls.

#include <algorithm>

#include <troupe/engine/rollout/scheduler.hpp>

namespace troupe {

std::vector<std::int64_t> Scheduler::host() {
  std::int64_t episodes = 0;
  for (const Entry& entry : entries_) episodes += entry.is_hosted ? entry.group.task.samples : 0;
  std::vector<std::int64_t> tasks;
  for (auto entry = entries_.begin(); entry != entries_.end() && episodes < options_.max_episodes; ++entry) {
    if (entry->is_hosted || !may_run(*entry)) continue;
    hand_on_lead(entry);
    entry->is_hosted = true;
    episodes += entry->group.task.samples;
    tasks.push_back(entry->group.task.id);
  }
  return tasks;
}

Scheduler::Entry* Scheduler::hosted(std::int64_t task) {
  const auto entry =
      std::ranges::find_if(entries_, [&](const Entry& one) { return one.is_hosted && one.group.task.id == task; });
  return entry == entries_.end() ? nullptr : &*entry;
}

void Scheduler::submit(Generate call) {
  ensure(!call.prompt.empty() && call.sampling.max_tokens > 0, "a call has a prompt and asks for tokens");
  const Generated answer{call.call};
  const std::size_t prompt_tokens = call.prompt.size();
  if (Entry* entry = hosted(call.task)) entry->calls.push_back({std::move(call), answer, {}, prompt_tokens});
}

void Scheduler::forget(const Forget& forget) {
  Entry* entry = hosted(forget.task);
  if (entry == nullptr) return;
  const auto is_meant = [&](const Call& call) {
    return call.order.episode == forget.episode && (forget.call < 0 || call.order.call == forget.call);
  };
  drop_calls(entry->calls, is_meant);
  drop_calls(entry->kept, is_meant);
}

void Scheduler::drop_calls(std::list<Call>& calls, const std::function<bool(const Call&)>& unwanted) {
  for (auto call = calls.begin(); call != calls.end();) {
    if (unwanted(*call)) {
      pool_.release(call->cached);
      call = calls.erase(call);
    } else {
      ++call;
    }
  }
}

bool Scheduler::start_call(Entry& entry, Call& call, const Step& step) {
  const std::span prompt(call.order.prompt);
  // The last token has to go through the model, for its logits.
  const auto usable_tokens = [&](const Call& old) {
    const std::int64_t tokens = old.cached.tokens;
    const bool leads_here = old.order.episode == call.order.episode && tokens < std::ssize(prompt) &&
                            std::ranges::equal(prompt.first(tokens), std::span(old.order.prompt).first(tokens));
    return leads_here ? tokens : 0;
  };
  const auto earlier = std::ranges::max_element(entry.kept, {}, usable_tokens);
  call.goes_on = earlier != entry.kept.end() && usable_tokens(*earlier) > 0;
  if (call.goes_on) {
    call.cached = std::move(earlier->cached);
    entry.kept.erase(earlier);
    prompt_tokens_ += std::ssize(prompt);
    reused_tokens_ += call.cached.tokens;
  } else if (!start_prompt(prompt, call.cached, step)) {
    return false;
  }
  if (call.answer.completion.tokens.empty()) call.answer.cached_tokens = call.cached.tokens;
  return true;
}

bool Scheduler::is_about_to_read(std::int32_t slot) const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    return std::ranges::any_of(entry.calls, [&](const Call& call) { return call.cached.latest_slot == slot; });
  });
}

bool Scheduler::schedule_calls(Entry& entry, Step& step, std::int64_t& prefill, std::int64_t& sequences) {
  for (Call& call : entry.calls) {
    if (sequences == 0) break;
    if (call.answer.completion.stop != Stop::none) continue;
    std::vector<std::int32_t>& tokens = call.order.prompt;
    const std::vector<std::int32_t>& sampled = call.answer.completion.tokens;
    if (tokens.size() < call.prompt_tokens + sampled.size()) tokens.push_back(sampled.back());
    if (call.cached.pages.empty() && (prefill == 0 || !start_call(entry, call, step))) return false;
    const std::int64_t old_tokens = call.cached.tokens;
    const bool is_whole = feed(tokens, call.cached, {}, !sampled.empty(), step, prefill);
    // An episode that branches at every turn would use up the snapshots. The step ends at a fork, so no later run of it
    // can get a slot that an earlier one reads.
    if (call.cached.tokens == call.cached.fork && call.cached.tokens > old_tokens)
      pool_.drop_inner_snapshots(call.cached, [this](std::int32_t slot) { return is_about_to_read(slot); });
    pool_.offer(call.cached, tokens, old_tokens);
    if (!is_whole) return false;
    step.outputs.push_back(std::ssize(step.tokens) - 1);
    step.draws.push_back({&entry.group, 0, 1, &call, sampled.empty() ? &call.cached : nullptr});
    --sequences;
  }
  return true;
}

std::vector<Generated> Scheduler::collect_calls() {
  std::vector<Generated> answers;
  for (Entry& entry : entries_) {
    for (auto next = entry.calls.begin(); next != entry.calls.end();) {
      const auto call = next++;
      if (call->answer.completion.stop == Stop::none) continue;
      answers.push_back(std::move(call->answer));
      entry.kept.splice(entry.kept.end(), entry.calls, call);
      const auto is_own = [episode = call->order.episode](const Call& one) { return one.order.episode == episode; };
      std::int64_t surplus = std::ranges::count_if(entry.kept, is_own) - options_.kept_branches;
      drop_calls(entry.kept, [&](const Call& one) { return is_own(one) && surplus-- > 0; });
    }
  }
  return answers;
}

}  // namespace troupe
