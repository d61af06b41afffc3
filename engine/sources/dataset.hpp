#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <troupe/engine/trajectory/group.hpp>

namespace troupe {

struct Prompt {
  /// This is the row's place among those of all files, from 0.
  std::int64_t row = 0;
  std::vector<std::int32_t> ids;
  /// These have the meanings that they have in a Task.
  std::string answer, source, fields, messages;
  /// Under `sft`, this is the one sample that the row brings along.
  std::vector<Trajectory> samples;
  /// It is false for a pick that is over the limit, which then has only its row.
  bool fits = true;

  /// Counts the tokens that the limit on a row's length is for.
  std::int64_t length() const { return std::ssize(ids) + (samples.empty() ? 0 : std::ssize(samples.front().tokens)); }
};

/// Rows that become tokens only when they are asked for. It keeps a byte for each, which says whether the prompt is
/// within the limit, and learns that as late as it can. Nothing but size() and skipped() depends on when it does.
///
/// Copies share what they have learned. Any thread may ask for the counts; the rest is for one at a time.
class Dataset {
 public:
  /// It tokenizes a row, and is called from several threads at once. Throws InputError.
  using Encode = std::function<Prompt(std::int64_t row)>;

  /// The first two constructors are for prompts that have their tokens already.
  Dataset();
  explicit Dataset(std::vector<Prompt> prompts);
  Dataset(std::int64_t rows, std::int64_t max_tokens, Encode encode);

  std::int64_t rows() const;
  /// Counts the rows that have been found too long so far.
  std::int64_t skipped() const;
  /// Counts the prompts of an epoch. Until all rows are counted, it returns the most that there can be.
  std::int64_t size() const { return rows() - skipped(); }
  std::int64_t uncounted() const;

  /// Tokenizes these rows, on all cores, and returns their lengths.
  std::vector<std::int64_t> measure(std::span<const std::size_t> rows) const;
  /// Records the row's length in tokens, or a bound on it that is within the limit.
  void record(std::size_t row, std::int64_t tokens) const;
  bool is_counted(std::size_t row) const;
  /// Measures those of these rows that are not counted yet.
  void count(std::span<const std::size_t> rows) const;
  void count_all() const;

  /// Both need a row that is counted, and prompt() needs one that fits.
  bool fits(std::size_t row) const;
  Prompt prompt(std::size_t row) const;
  /// Returns all prompts that fit, in the order of the rows.
  std::vector<Prompt> prompts() const;

  /// Returns a number of tokens that no prompt that fits exceeds.
  std::int64_t longest() const;

  /// These figures come from a sample of the rows.
  struct Estimate {
    std::int64_t mean_tokens = 0;
    double share_too_long = 0;
  } estimate;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// The prompts that fit, epoch after epoch. An epoch's order is that of all rows, which depends on the seed and the
/// epoch alone, without the rows that are too long.
class PromptOrder {
 public:
  struct Turn {
    std::int64_t epoch = 0;
    Prompt prompt;
  };

  PromptOrder(Dataset data, bool shuffle, std::int64_t seed);

  /// `index` counts from the start of the first epoch. Throws InputError for a row that cannot be tokenized.
  Turn at(std::int64_t index);

 private:
  void begin(std::int64_t epoch);

  Dataset data_;
  bool shuffle_;
  std::int64_t seed_, epoch_ = -1;
  /// These are the epoch's rows. Of the first `seen_`, the `kept_` that fit have been moved to the front.
  std::vector<std::size_t> order_;
  std::size_t seen_ = 0, kept_ = 0;
};

/// Returns the numbers from 0 to `count` - 1, in an order that depends on `seed` and `stream` alone.
std::vector<std::size_t> shuffled(std::size_t count, std::int64_t seed, std::int64_t stream);

}  // namespace troupe
