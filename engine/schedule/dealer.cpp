#include <algorithm>
#include <numeric>

#include <troupe/engine/reward/rewards.hpp>
#include <troupe/engine/schedule/dealer.hpp>

namespace troupe {
namespace {

std::int64_t trainable_tokens(const Group& group) {
  std::int64_t count = 0;
  for (const Sample& sample : group.samples) count += std::ranges::count(sample.loss_mask, 1);
  return count;
}

std::int64_t tokens_of(const Group& group) {
  std::int64_t count = std::ssize(group.request.prompt);
  for (const Sample& sample : group.samples) count += std::ssize(sample.tokens);
  return count;
}

}  // namespace

std::vector<Batch> Dealer::deal(Batch batch) {
  for (const Group& group : batch.groups) trainable_ += trainable_tokens(group);
  std::erase_if(batch.groups, [](const Group& group) { return !has_signal(group) || trainable_tokens(group) == 0; });
  // The largest first, so that the small ones fill the gaps. A rank alone keeps the data order.
  if (tokens_.size() > 1) std::ranges::stable_sort(batch.groups, std::greater(), tokens_of);

  std::vector<Batch> hands(tokens_.size(), {.step = batch.step, .last = batch.last, .trainable_tokens = trainable_});
  for (Group& group : batch.groups) {
    const auto least = std::ranges::min_element(tokens_);
    *least += tokens_of(group);
    hands[least - tokens_.begin()].groups.push_back(std::move(group));
  }
  if (!batch.last) return hands;
  for (std::size_t moves = 0; moves < 2 * tokens_.size() && even_out(hands);) ++moves;
  *this = Dealer(tokens_.size());
  return hands;
}

bool Dealer::even_out(std::vector<Batch>& hands) {
  const auto [least, most] = std::ranges::minmax_element(tokens_);
  std::vector<Group>& groups = hands[most - tokens_.begin()].groups;
  if (groups.empty()) return false;
  Group& group = *std::ranges::max_element(groups, {}, trainable_tokens);
  const std::int64_t prompt = std::ssize(group.request.prompt);
  const std::int64_t share = (std::reduce(tokens_.begin(), tokens_.end()) + prompt) / std::ssize(tokens_);
  Group part{group.request};
  std::int64_t taken = *least + prompt;
  while (group.samples.size() > 1 && taken < share) {
    const std::int64_t length = std::ssize(group.samples.back().tokens);
    if (taken + length >= *most) break;
    taken += length;
    *most -= length;
    part.samples.push_back(std::move(group.samples.back()));
    group.samples.pop_back();
  }
  if (part.samples.empty()) return false;
  *least = taken;
  hands[least - tokens_.begin()].groups.push_back(std::move(part));
  return true;
}

}  // namespace troupe
