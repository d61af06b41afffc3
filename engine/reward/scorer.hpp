#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <troupe/engine/reward/grader.hpp>
#include <troupe/engine/reward/inbox.hpp>

namespace troupe {

/// Scores many groups at once, with a grader for each part of the reward. One thread uses it, and no method blocks.
/// The staleness bound limits the groups that it holds.
class Scorer {
 public:
  struct News {
    /// These have each sample's reward and details, and are in the order in which they were finished.
    std::vector<Group> scored;
    /// They have the role "reward" and no time. One with a pid is about a process of the reward.
    std::vector<Event> events;
    /// This says why the run cannot go on, and is empty if it can.
    std::string failure;
  };

  /// `wake` is called, from any thread, when take() has something new.
  Scorer(const Reward& reward, const RunConfig& config, const PromptText& prompt_text, std::function<void()> wake);
  Scorer(const Scorer&) = delete;
  Scorer& operator=(const Scorer&) = delete;

  void submit(Group group);
  News take();

 private:
  struct Open {
    std::shared_ptr<Group> group;
    /// They are indexed by part and sample. A part that is not for this row has none.
    std::vector<std::vector<Score>> scores;
    std::size_t missing = 0;
    /// These samples are taken out of the group meanwhile. They go by their places in it.
    std::map<std::size_t, Trajectory> set_aside;
  };

  struct Delivery {
    std::int64_t ticket;
    std::size_t part;
    Verdict verdict;
  };

  void record(Delivery delivery, News& news);
  void sum(const Open& open, std::size_t index) const;

  Reward reward_;
  std::map<std::int64_t, Open> open_;
  std::int64_t next_ticket_ = 0;
  /// It counts the samples that each part has had, and is -1 once the part has given a number.
  std::map<std::size_t, std::int64_t> declined_;
  Inbox<Delivery> inbox_;
  // The graders come last, so that they have ended before the inbox does.
  std::vector<std::unique_ptr<Grader>> graders_;
};

/// Scores these groups and waits for them, as long as the reward's own deadlines allow. Stops at a failure.
Scorer::News score_now(const Reward& reward, const RunConfig& config, const PromptText& prompt_text,
                       std::vector<Group> groups);

}  // namespace troupe
