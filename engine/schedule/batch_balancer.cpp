#include <algorithm>
#include <limits>
#include <numeric>

#include <troupe/engine/config/mesh.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/schedule/batch_balancer.hpp>
#include <troupe/engine/train/advantages.hpp>
#include <troupe/engine/trajectory/packer.hpp>

namespace troupe {
namespace {

std::int64_t trainable_tokens(const Group& group) {
  std::int64_t count = 0;
  for (const Trajectory& sample : group.samples) count += std::ranges::count(sample.loss_mask, 1);
  return count;
}

std::int64_t tokens_of(const Group& group) {
  std::int64_t count = std::ssize(group.task.prompt);
  for (const Trajectory& sample : group.samples) count += std::ssize(sample.tokens);
  return count;
}

}  // namespace

BatchBalancer::BatchBalancer(const RunConfig& config, const OwnParts& own)
    : needs_signal_(!Algorithm(config, own).needs_every_group() && config.algorithm.balance_coef == 0),
      in_lockstep_(Mesh(config.trainer, 0).in_lockstep()),
      micro_batch_tokens_(config.trainer.micro_batch_tokens),
      tokens_(Mesh(config.trainer, 0).batch.count) {}

std::vector<Batch> BatchBalancer::divide(Batch batch) {
  for (Group& group : batch.groups) {
    const std::int64_t trainable = trainable_tokens(group);
    trainable_ += trainable;
    samples_ += std::ranges::count_if(group.samples,
                                      [](const Trajectory& one) { return std::ranges::count(one.loss_mask, 1) > 0; });
    if (trainable > 0 && (!needs_signal_ || has_signal(group))) held_.push_back(std::move(group));
  }
  // Each replica gets as many tokens as fill whole micro-batches on all.
  std::int64_t room = std::numeric_limits<std::int64_t>::max();
  if (in_lockstep_ && !batch.last) {
    const std::int64_t held =
        std::transform_reduce(held_.begin(), held_.end(), std::int64_t{0}, std::plus(), tokens_of);
    room = held / std::ssize(tokens_) / micro_batch_tokens_ * micro_batch_tokens_;
    if (room == 0) return {};
  }
  // The largest groups go first, so that the small ones fill the gaps. A replica alone keeps the data order.
  if (tokens_.size() > 1) std::ranges::stable_sort(held_, std::greater(), tokens_of);

  std::vector<Batch> shares(tokens_.size(), {.step = batch.step,
                                             .last = batch.last,
                                             .trainable_tokens = trainable_,
                                             .trainable_samples = samples_,
                                             .publish = batch.publish,
                                             .held_out = batch.held_out});
  for (Group& group : std::exchange(held_, {})) {
    const auto least = std::ranges::min_element(tokens_);
    const bool fits = *least == 0 || tokens_of(group) <= room - *least;
    if (fits) *least += tokens_of(group);
    (fits ? shares[least - tokens_.begin()].groups : held_).push_back(std::move(group));
  }
  if (!batch.last && !in_lockstep_) return shares;
  for (std::size_t moves = 0; moves < 2 * tokens_.size() && even_out(shares);) ++moves;
  std::ranges::fill(tokens_, 0);
  if (batch.last) trainable_ = samples_ = 0;
  if (!in_lockstep_) return shares;
  std::int64_t passes = 0, pieces = 0;
  for (const Batch& share : shares) {
    const std::deque<MicroBatch> packed = pack(share.groups, micro_batch_tokens_);
    passes = std::max(passes, std::ssize(packed));
    pieces = std::max(pieces, std::ranges::count_if(packed, &MicroBatch::is_piece));
  }
  for (Batch& share : shares) std::tie(share.passes, share.pieces) = std::pair(passes, pieces);
  return shares;
}

bool BatchBalancer::even_out(std::vector<Batch>& shares) {
  const auto [least, most] = std::ranges::minmax_element(tokens_);
  std::vector<Group>& groups = shares[most - tokens_.begin()].groups;
  if (groups.empty()) return false;
  Group& group = *std::ranges::max_element(groups, {}, trainable_tokens);
  const std::int64_t prompt = std::ssize(group.task.prompt);
  const std::int64_t share = (std::reduce(tokens_.begin(), tokens_.end()) + prompt) / std::ssize(tokens_);
  Group part{group.task};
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
  shares[least - tokens_.begin()].groups.push_back(std::move(part));
  return true;
}

}  // namespace troupe
