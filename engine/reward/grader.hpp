#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <troupe/engine/reward/rewards.hpp>

namespace troupe {

struct CallNotice;

/// What one part gives one sample.
struct Score {
  /// The value is NaN if the part has nothing to say.
  double value = std::numeric_limits<double>::quiet_NaN();
  bool timed_out = false;
  std::vector<Figure> details;
};

/// The scores of a group's samples from `first` on, or why there are none.
struct Verdict {
  std::size_t first = 0;
  std::vector<Score> scores;
  std::string problem;
};

/// Gives the text of a prompt or an episode, on any thread.
using PromptText = std::function<std::string(std::span<const std::int32_t>, bool skip_special)>;

/// One part of a reward at work, on threads of its own. Its end does not wait for the groups that it has.
class Grader {
 public:
  using Done = std::function<void(Verdict)>;
  using Notify = std::function<void(CallNotice)>;

  virtual ~Grader() = default;

  /// Returns at once. Verdicts follow, on any thread, until each sample is in one or one has a problem.
  virtual void score(const std::shared_ptr<const Group>& group, const Done& done) = 0;
};

/// Grades a part that has a function.
std::unique_ptr<Grader> function_grader(const RewardPart& part);

/// Grades a part of the type model. It reads the score that the role has left among each sample's details.
std::unique_ptr<Grader> model_grader(const RewardPart& part);

/// These set up and grade a part of the type python, program, http or judge. The first throws InputError, which names
/// no run file.
RewardPart outside_part(const RewardConfig& settings, const RunConfig& config);
std::unique_ptr<Grader> outside_grader(const RewardPart& part, const RunConfig& config, PromptText prompt_text,
                                       Grader::Notify notify);

/// Returns the most processes that a part has at once.
std::int64_t processes_of(const RewardPart& part);

}  // namespace troupe
