#include <algorithm>
#include <ranges>

#include <troupe/engine/episodes/episodes.hpp>
#include <troupe/engine/trajectory/tree.hpp>
#include <troupe/io/hash.hpp>

namespace troupe {
namespace {

/// Gives the task the messages that all conversations open with, and each sample the rest of its own.
void share_opening(Group& group, const std::vector<std::pair<Json, std::size_t>>& conversations) {
  auto held = std::views::filter(conversations, [](const auto& one) { return !one.first.empty(); });
  if (held.empty()) return;
  const auto& first = held.front().first.get_ref<const Json::array_t&>();
  auto shared = std::ssize(first);
  for (const auto& [messages, opening] : held) {
    const auto same = std::ranges::mismatch(first, messages.get_ref<const Json::array_t&>()).in1 - first.begin();
    shared = std::min({shared, static_cast<std::ptrdiff_t>(opening), same});
  }
  if (held.front().second > 0) group.task.messages = to_text(Json::array_t(first.begin(), first.begin() + shared));
  for (std::size_t i = 0; i < conversations.size(); ++i) {
    const Json& messages = conversations[i].first;
    group.samples[i].messages =
        messages.empty() ? "[]" : to_text(Json::array_t(messages.begin() + shared, messages.end()));
  }
}

}  // namespace

Episodes::OpenGroup* Episodes::find(std::int64_t task) {
  const auto index = index_of_task_.find(task);
  return index == index_of_task_.end() ? nullptr : &groups_.at(index->second);
}

void Episodes::assign(const Assignment& assignment) {
  const Task& task = assignment.task;
  const auto [place, is_new] = groups_.try_emplace(task.index);
  OpenGroup& open = place->second;
  if (is_new) {
    open.group = {task, std::vector<Trajectory>(task.samples)};
    open.conversations.resize(task.samples);
  } else {
    cancel({open.group.task.id});
  }
  open.group.task.id = task.id;
  open.sampler = assignment.sampler;
  index_of_task_[task.id] = task.index;
  if (open.ended == task.samples) return finish(open);
  // The sampler needs to know only when to run it, and with which weights.
  to_sampler_(open.sampler, Task{.id = task.id,
                                 .held_out = task.held_out,
                                 .step = task.step,
                                 .min_version = task.min_version,
                                 .exact = task.exact,
                                 .samples = task.samples});
}

void Episodes::cancel(Cancel cancel) {
  OpenGroup* open = find(cancel.task);
  if (open == nullptr) return;
  set_hosted(*open, false);
  index_of_task_.erase(std::exchange(open->group.task.id, -1));
  to_sampler_(open->sampler, cancel);
}

void Episodes::set_hosted(OpenGroup& open, bool is_hosted) {
  if (std::exchange(open.is_hosted, is_hosted) == is_hosted) return;
  hosted_playing_ += (is_hosted ? 1 : -1) * std::ssize(open.playing);
  const Task& task = open.group.task;
  startable_.erase({task.step, task.index});
  if (is_hosted && open.started < task.samples) startable_.emplace(task.step, task.index);
}

void Episodes::receive(Hosting hosting) {
  OpenGroup* open = find(hosting.task);
  if (open == nullptr) return;
  if (open->ended == open->group.task.samples) {
    if (hosting.has_ended) finish(*open);
    return;
  }
  set_hosted(*open, true);
  for (const std::int64_t episode : open->playing) {
    for (const std::int64_t call : std::views::keys(playing_.at(episode).calls)) send(episode, call);
  }
}

void Episodes::receive(Generated answer) {
  const auto owner = episode_of_call_.extract(answer.call);
  if (owner.empty()) return;
  Playing& playing = playing_.at(owner.mapped());
  const OpenCall call = std::move(playing.calls.extract(answer.call).mapped());
  playing.episode.end_turn(call.turn, std::exchange(answer.completion, {}), answer.prompt_routes);
  call.done(std::move(answer));
}

std::int64_t Episodes::begin(OpenGroup& open, std::int64_t sample) {
  playing_.emplace(next_episode_, Playing{open.group.task.index, sample});
  open.playing.insert(next_episode_);
  hosted_playing_ += open.is_hosted ? 1 : 0;
  return next_episode_++;
}

std::optional<std::int64_t> Episodes::start_next() {
  if (startable_.empty() || hosted_playing_ >= capacity_) return std::nullopt;
  OpenGroup& open = groups_.at(startable_.begin()->second);
  if (open.started + 1 == open.group.task.samples) startable_.erase(startable_.begin());
  return begin(open, open.started++);
}

void Episodes::ask(std::int64_t episode, std::int64_t turn, Sampling sampling, Done done,
                   std::optional<std::int64_t> seed) {
  Playing& playing = playing_.at(episode);
  const Task& task = task_of(episode);
  const auto own_seed = random_bits({seed_, task.epoch, task.row, playing.sample, playing.episode.seed_of(turn)});
  playing.calls.emplace(next_call_, OpenCall{turn, seed.value_or(own_seed), std::move(sampling), std::move(done)});
  episode_of_call_[next_call_] = episode;
  send(episode, next_call_++);
}

void Episodes::send(std::int64_t episode, std::int64_t call) {
  const Playing& playing = playing_.at(episode);
  const OpenGroup& open = groups_.at(playing.index);
  if (!open.is_hosted) return;
  const OpenCall& own = playing.calls.at(call);
  to_sampler_(open.sampler, Generate{open.group.task.id, episode, call, playing.episode.prompt_of(own.turn),
                                     own.sampling, own.seed, playing.episode.unrouted(own.turn)});
}

void Episodes::drop(std::int64_t episode, std::int64_t turn) {
  Playing& playing = playing_.at(episode);
  playing.episode.drop(turn);
  const auto call = std::ranges::find(playing.calls, turn, [](const auto& one) { return one.second.turn; });
  if (call == playing.calls.end()) return;
  if (const OpenGroup& open = groups_.at(playing.index); open.is_hosted)
    to_sampler_(open.sampler, Forget{open.group.task.id, episode, call->first});
  episode_of_call_.erase(call->first);
  playing.calls.erase(call);
}

Episodes::Playing Episodes::remove(std::int64_t episode) {
  Playing playing = std::move(playing_.extract(episode).mapped());
  for (const std::int64_t call : std::views::keys(playing.calls)) episode_of_call_.erase(call);
  OpenGroup& open = groups_.at(playing.index);
  open.playing.erase(episode);
  if (open.is_hosted) {
    --hosted_playing_;
    to_sampler_(open.sampler, Forget{open.group.task.id, episode});
  }
  return playing;
}

std::int64_t Episodes::restart(std::int64_t episode) {
  const Playing old = remove(episode);
  return begin(groups_.at(old.index), old.sample);
}

void Episodes::end(std::int64_t episode, Ending ending) {
  const Playing playing = remove(episode);
  OpenGroup& open = groups_.at(playing.index);
  Trajectory& sample = open.group.samples.at(playing.sample) = playing.episode.trajectory();
  std::tie(sample.stop, sample.reward, sample.is_scored) = std::tie(ending.stop, ending.reward, ending.is_scored);
  sample.notes = std::move(ending.notes);
  std::ranges::move(ending.details, std::back_inserter(sample.details));
  // An agent that sends texts or ids has no conversation, but a reward looks for its last reply there.
  if (ending.messages.empty() && !sample.turns.empty())
    ending.messages = Json::array({{{"role", "assistant"}, {"content", sample.text}}});
  open.conversations[playing.sample] = {std::move(ending.messages), ending.opening};
  if (++open.ended == open.group.task.samples && open.group.task.id >= 0)
    to_sampler_(open.sampler, Cancel{open.group.task.id});
}

void Episodes::finish(OpenGroup& open) {
  Group& group = finished_.emplace_back(std::move(open.group));
  share_prompt(group);
  share_opening(group, open.conversations);
  index_of_task_.erase(group.task.id);
  groups_.erase(group.task.index);
}

}  // namespace troupe
