#include <algorithm>
#include <atomic>
#include <future>
#include <limits>
#include <numeric>

#include <troupe/engine/sources/dataset.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/io/host.hpp>

namespace troupe {
namespace {

// Fewer rows are not worth a thread.
constexpr std::size_t rows_per_thread = 256;

std::vector<std::size_t> in_order(std::size_t count) {
  std::vector<std::size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

}  // namespace

struct Dataset::State {
  enum class Fit : std::uint8_t { unknown, fits, too_long };

  Encode encode;
  std::int64_t max_tokens = 0, longest = 0;
  std::vector<Fit> rows;
  std::atomic<std::int64_t> counted = 0, skipped = 0;
};

Dataset::Dataset() : Dataset(0, 0, {}) {}

Dataset::Dataset(std::vector<Prompt> prompts)
    : Dataset(std::ssize(prompts), std::numeric_limits<std::int64_t>::max(), {}) {
  for (std::size_t row = 0; row < prompts.size(); ++row) record(row, prompts[row].length());
  state_->encode = [all = std::move(prompts)](std::int64_t row) { return all[row]; };
}

Dataset::Dataset(std::int64_t rows, std::int64_t max_tokens, Encode encode) : state_(std::make_shared<State>()) {
  state_->encode = std::move(encode);
  state_->max_tokens = max_tokens;
  state_->rows.resize(rows);
}

std::int64_t Dataset::rows() const { return std::ssize(state_->rows); }
std::int64_t Dataset::skipped() const { return state_->skipped; }
std::int64_t Dataset::uncounted() const { return rows() - state_->counted; }
std::int64_t Dataset::longest() const { return uncounted() > 0 ? state_->max_tokens : state_->longest; }
bool Dataset::is_counted(std::size_t row) const { return state_->rows[row] != State::Fit::unknown; }
bool Dataset::fits(std::size_t row) const { return state_->rows[row] == State::Fit::fits; }

void Dataset::record(std::size_t row, std::int64_t tokens) const {
  if (is_counted(row)) return;
  const bool within = tokens <= state_->max_tokens;
  state_->rows[row] = within ? State::Fit::fits : State::Fit::too_long;
  ++state_->counted;
  if (within) {
    state_->longest = std::max(state_->longest, tokens);
  } else {
    ++state_->skipped;
  }
}

std::vector<std::int64_t> Dataset::measure(std::span<const std::size_t> rows) const {
  std::vector<std::int64_t> lengths(rows.size());
  const std::size_t threads =
      rows.size() < 2 * rows_per_thread ? 1 : std::min(rows.size() / rows_per_thread, allowed_cores().size());
  const auto work = [&](std::size_t part) {
    for (std::size_t i = rows.size() * part / threads; i < rows.size() * (part + 1) / threads; ++i) {
      lengths[i] = state_->encode(static_cast<std::int64_t>(rows[i])).length();
    }
  };
  std::vector<std::future<void>> others;
  for (std::size_t part = 1; part < threads; ++part) others.push_back(std::async(std::launch::async, work, part));
  // The rows are read in order, so that the first bad row is the one that is named.
  work(0);
  for (auto& other : others) other.get();
  for (std::size_t i = 0; i < rows.size(); ++i) record(rows[i], lengths[i]);
  return lengths;
}

void Dataset::count(std::span<const std::size_t> rows) const {
  std::vector<std::size_t> unknown;
  std::ranges::copy_if(rows, std::back_inserter(unknown), [&](std::size_t row) { return !is_counted(row); });
  measure(unknown);
}

void Dataset::count_all() const {
  if (uncounted() > 0) count(in_order(rows()));
}

Prompt Dataset::prompt(std::size_t row) const {
  ensure(fits(row), "only a prompt that fits is used");
  Prompt prompt = state_->encode(static_cast<std::int64_t>(row));
  if (prompt.length() <= longest()) return prompt;
  throw InputError(
      "row {} of the data, counted from 0, has {} tokens: more than its bytes, so it was taken to have at most {}. "
      "Shorten it, and go on with --allow-changes",
      row, prompt.length(), longest());
}

std::vector<Prompt> Dataset::prompts() const {
  count_all();
  std::vector<Prompt> all;
  for (std::size_t row = 0; row < state_->rows.size(); ++row) {
    if (fits(row)) all.push_back(prompt(row));
  }
  return all;
}

PromptOrder::PromptOrder(Dataset data, bool shuffle, std::int64_t seed)
    : data_(std::move(data)), shuffle_(shuffle), seed_(seed) {}

void PromptOrder::begin(std::int64_t epoch) {
  order_ = shuffle_ ? shuffled(data_.rows(), seed_, epoch) : in_order(data_.rows());
  epoch_ = epoch;
  seen_ = kept_ = 0;
}

PromptOrder::Turn PromptOrder::at(std::int64_t index) {
  while (true) {
    // Only a later epoch needs the exact size. The first ends early at worst, and then all its rows are counted.
    if (index >= data_.size()) data_.count_all();
    ensure(data_.size() > 0, "there are prompts to train on");
    const std::int64_t epoch = index / data_.size();
    const std::size_t place = index % data_.size();
    if (epoch != epoch_) begin(epoch);
    while (kept_ <= place && seen_ < order_.size()) {
      const auto next = std::span(order_).subspan(seen_, std::min(place + 1 - kept_, order_.size() - seen_));
      data_.count(next);
      seen_ += next.size();
      for (const std::size_t row : next) {
        if (data_.fits(row)) order_[kept_++] = row;
      }
    }
    if (kept_ > place) return {epoch, data_.prompt(order_[place])};
  }
}

std::vector<std::size_t> shuffled(std::size_t count, std::int64_t seed, std::int64_t stream) {
  // Fisher-Yates is written out, since std::shuffle differs between standard libraries, and a resume needs the same
  // order.
  std::vector<std::size_t> order = in_order(count);
  for (std::size_t i = count; i > 1; --i) {
    std::swap(order[i - 1], order[random_bits({seed, stream, static_cast<std::int64_t>(i)}) % i]);
  }
  return order;
}

}  // namespace troupe
