#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include <troupe/engine/rollout/page_pool.hpp>
#include <troupe/engine/trajectory/generation.hpp>

namespace troupe {

/// Decides which tokens go through the model next, which pages hold them, which weights to get, and when those
/// may come in.
///
/// Groups are served by step, then as they arrive. A group's prompt is cached once and shared by its completions. When
/// pages run out, the newest work gives up its pages and computes them again later, so the oldest always goes on.
///
/// In a run of episodes it draws no samples of a task. It hosts the task, which keeps the weights as a running group
/// does, and answers the gateway's calls for it. An episode keeps its pages between two calls, but gives them up rather
/// than let the sampler idle. scheduler_calls.cpp has that part.
class Scheduler {
 public:
  struct Options {
    CacheSize cache;
    std::int64_t max_sequences = 64;
    /// Prompts are cut into chunks of this size, so that a step stays short.
    std::int64_t prefill_tokens = 96;
    bool partial_rollout = true, recompute_on_swap = false, deterministic = false;
    /// A held-out prompt is served after this many steps, so that the trainers have work while it holds the version.
    std::int64_t steps_before_held_out = 0;
    /// Above 0 the run has episodes, and no further task is hosted while those that are have this many.
    std::int64_t max_episodes = 0;
    /// An episode keeps the pages of this many of its latest branches.
    std::int64_t kept_branches = 4;
    /// There is no shadow copy. A version is fetched only when it could be swapped in, and nothing runs until it is
    /// whole.
    bool updates_in_place = false;
  };

  /// The caller of next_step() appends to the completion of its `answer`.
  struct Call {
    /// The sampled tokens are added to its prompt as they go through the model, so that they share its pages.
    Generate order;
    Generated answer;
    PageList cached;
    std::size_t prompt_tokens = 0;
    /// It has the pages of an earlier call.
    bool goes_on = false;
  };

  /// The completions that draw their next token from one row of logits: all of a group's for the first token, or a
  /// call's.
  struct Draws {
    Group* group;
    std::size_t first, count;
    Call* call = nullptr;
    /// For their first token, these are the pages of their prompt.
    const PageList* prompt = nullptr;
  };

  struct Step {
    std::vector<std::int64_t> tokens, positions, outputs;
    PagedBatch batch;
    /// It says for each row whether its task is held out.
    std::vector<bool> is_held_out;
    /// There is one for each output row. They are valid until the scheduler is next called.
    std::vector<Draws> draws;
  };

  /// A request for the newest version after `newer_than`, or for the oldest.
  struct Want {
    std::int64_t newer_than;
    bool oldest;
  };

  explicit Scheduler(const Options& options);

  void submit(Task task);
  void cancel(std::int64_t id);
  /// Whether the scheduler has work. While it has none, no page holds anything that is still needed.
  bool has_work() const;
  /// Returns the next step, which is empty if nothing can run. The caller runs it, appends the tokens that it draws,
  /// and marks the samples that stop.
  Step next_step();
  /// Frees the pages of the samples that have stopped, and returns the groups that are complete.
  std::vector<Group> collect();

  /// Returns the ids of the tasks that it hosts from now on.
  std::vector<std::int64_t> host();
  /// These two ignore a task that it does not host.
  void submit(Generate call);
  void forget(const Forget& forget);
  /// Returns the answers to the calls that have stopped.
  std::vector<Generated> collect_calls();

  void published(std::int64_t version);
  /// Returns what to fetch into the shadow copy, if that is free. It is an older version if a task that was issued
  /// again needs one. The caller then owes an arrived().
  std::optional<Want> next_pull();
  /// Notes that this version waits in the shadow. If it is older, or without partial rollouts, no further group starts.
  void arrived(std::int64_t version);
  std::optional<std::int64_t> shadow() const { return shadow_; }
  bool can_swap() const;
  void swapped(std::int64_t version);
  /// Returns the version in use, or -1 while the sampler has no whole weights.
  std::int64_t version() const { return version_; }
  std::size_t groups() const;
  const PagePool& pool() const { return pool_; }
  /// Returns how often a prompt or a completion has lost its pages to other work.
  std::int64_t evictions() const { return evictions_; }
  /// Returns the fraction of all prompt tokens so far that were found in the pages of another group, and so not
  /// computed.
  double reused_share() const;

 private:
  struct Entry {
    Group group;
    /// These are the pages of the prompt, and then of each completion.
    std::vector<PageList> cached;
    /// It is the first of its Queue, and has not been scheduled yet.
    bool leads_queue = true;

    bool is_hosted = false;
    /// The open calls are in the order in which they came. Those that are kept for their pages are in that of their
    /// ends.
    std::list<Call> calls, kept;

    bool started() const { return is_hosted || (!group.samples.empty() && !group.samples.front().tokens.empty()); }
  };

  /// Tasks that are served at the same turn, and need the same version. Until one is scheduled, only the first of
  /// them is among the entries, where it stands for all. So a step's cost does not grow with the tasks that wait.
  using Queue = std::tuple<std::int64_t, bool, std::int64_t, bool>;
  using Entries = std::list<Entry>;

  Queue queue_of(const Task& task) const;
  void insert(Entries::iterator before, Task task);
  /// If the entry leads its queue, puts the next of that queue behind it.
  void hand_on_lead(Entries::iterator entry);
  void drop(const std::function<bool(const Task&)>& unwanted);
  std::optional<Want> wanted() const;
  /// Returns the version that waits for the running work, in the shadow or before it is fetched.
  std::optional<std::int64_t> next_version() const { return shadow_ ? shadow_ : awaited_; }
  bool goes_back() const { return next_version().value_or(version_) < version_; }
  bool may_run(const Entry& entry) const;
  /// Adds the group's work to `step`. Returns false if no later group may run in it.
  bool schedule(Entry& entry, Step& step, std::int64_t& prefill, std::int64_t& sequences);
  /// Adds rows for the tokens that `cached` lacks, which follow those of `prefix`. Returns true if that reaches the
  /// last one. With `decodes`, the last was just sampled, and costs nothing of the prefill budget.
  bool feed(std::span<const std::int32_t> tokens, PageList& cached, const PageList& prefix, bool decodes, Step& step,
            std::int64_t& prefill);
  /// Gives a prompt that has no pages all that it needs, the first ones shared if they can be. Returns false if there
  /// is no room.
  bool start_prompt(std::span<const std::int32_t> prompt, PageList& cached, const Step& step);
  /// Returns the number of tokens, in whole pages, that the prompt shares with the other one that is most like it.
  std::int64_t fork_of(std::span<const std::int32_t> prompt) const;
  /// Gets pages for `tokens`, from later work if need be.
  bool reserve(PageList& target, std::int64_t tokens, const Step& step);
  void evict(PageList& cached);

  Entry* hosted(std::int64_t task);
  /// Does for the entry's calls what schedule() does for samples.
  bool schedule_calls(Entry& entry, Step& step, std::int64_t& prefill, std::int64_t& sequences);
  /// Gives the call the pages of the earlier one that it goes on from, or else starts its prompt.
  bool start_call(Entry& entry, Call& call, const Step& step);
  void drop_calls(std::list<Call>& calls, const std::function<bool(const Call&)>& unwanted);
  bool is_about_to_read(std::int32_t slot) const;

  Options options_;
  Entries entries_;
  /// These are the tasks behind the leader of each queue that has one.
  std::map<Queue, std::deque<Task>> waiting_;
  PagePool pool_;
  std::int64_t prompt_tokens_ = 0, reused_tokens_ = 0;
  std::int64_t version_ = -1, newest_ = -1, evictions_ = 0;
  std::optional<Want> pulling_;
  std::optional<std::int64_t> shadow_, awaited_;
};

}  // namespace troupe
