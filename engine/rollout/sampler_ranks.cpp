#include <algorithm>

#include <troupe/engine/rollout/sampler_ranks.hpp>

namespace troupe {
namespace {

template <class To, class From>
std::vector<To> same_bytes(const std::vector<From>& from) {
  std::vector<To> to(from.size() * sizeof(From) / sizeof(To));
  std::ranges::copy(std::as_bytes(std::span(from)), std::as_writable_bytes(std::span(to)).begin());
  return to;
}

}  // namespace

RankOrder RankOrder::step(const StepInput& input, const PagedBatch& batch) {
  return {.kind = Kind::step,
          .tokens = input.tokens,
          .positions = input.positions,
          .outputs = input.outputs,
          .page_table = batch.page_table,
          .rows = same_bytes<std::int32_t>(batch.rows),
          .runs = same_bytes<std::int32_t>(batch.runs),
          .allows_chunks = batch.allows_chunks};
}

PagedBatch RankOrder::batch() const {
  return {page_table, same_bytes<PagedRow>(rows), same_bytes<StateRun>(runs), allows_chunks};
}

std::vector<std::int64_t> SamplerRanks::meet(std::int64_t number, const std::shared_ptr<std::string>& bytes) const {
  const auto numbers = std::make_shared<std::vector<std::int64_t>>(host_->size(), number);
  host_->wait(host_->start_gather(std::as_writable_bytes(std::span(*numbers)), numbers));
  bytes->resize(numbers->front());
  // The parts of an exchange cannot overlap, so the first rank has a copy for each.
  const bool is_first = host_->rank() == 0;
  std::vector<std::uint64_t> sent(host_->size(), is_first ? bytes->size() : 0), received(sent.size());
  sent.front() = 0;
  received.front() = is_first ? 0 : bytes->size();
  for (std::size_t rank = 2; is_first && rank < sent.size(); ++rank) *bytes += bytes->substr(0, sent[rank]);
  auto* data = reinterpret_cast<std::byte*>(bytes->data());
  host_->wait(host_->start_exchange({data, data, std::move(sent), std::move(received)}, bytes));
  return {numbers->begin() + 1, numbers->end()};
}

std::vector<std::int64_t> SamplerRanks::send(const RankOrder& order) const {
  const auto bytes = std::make_shared<std::string>(wire::encode(order));
  return meet(std::ssize(*bytes), bytes);
}

RankOrder SamplerRanks::receive(std::int64_t report) const {
  const auto bytes = std::make_shared<std::string>();
  meet(report, bytes);
  return wire::decode<RankOrder>(*bytes);
}

}  // namespace troupe
