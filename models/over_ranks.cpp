#include <numeric>

#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include <troupe/models/over_ranks.hpp>

namespace troupe {
namespace {

at::Tensor exchanged(Collectives& group, const at::Tensor& rows, const RowCounts& counts) {
  const std::int64_t width = rows.size(1), arriving = std::reduce(counts.received.begin(), counts.received.end());
  const auto in_bytes = [&](const std::vector<std::int64_t>& of_rows) {
    std::vector<std::uint64_t> bytes(of_rows.begin(), of_rows.end());
    for (std::uint64_t& count : bytes) count *= width * rows.element_size();
    return bytes;
  };
  // A tensor without elements has no address to give.
  const at::Tensor received = at::empty({std::max<std::int64_t>(1, arriving), width}, rows.options());
  const at::Tensor sent = rows.numel() > 0 ? rows.contiguous() : at::empty({1}, rows.options());
  group.wait(group.start_exchange(
      {static_cast<const std::byte*>(sent.const_data_ptr()), static_cast<std::byte*>(received.data_ptr()),
       in_bytes(counts.sent), in_bytes(counts.received)},
      std::make_shared<Tensors>(Tensors{sent, received})));
  return received.narrow(0, 0, arriving);
}

}  // namespace

at::Tensor all_reduce(Collectives& group, const at::Tensor& term) {
  auto sum = std::make_shared<at::Tensor>(term.contiguous());
  std::optional<Collectives::Ticket> ticket;
  if (term.scalar_type() == at::kBFloat16)
    ticket = group.start_narrow_sum({static_cast<std::byte*>(sum->data_ptr()), sum->nbytes()}, sum);
  if (!ticket) {
    *sum = sum->to(at::kFloat);
    ticket = group.start_sum({sum->data_ptr<float>(), static_cast<std::size_t>(sum->numel())}, sum);
  }
  group.follow(*ticket);
  return sum->to(term.scalar_type());
}

at::Tensor all_gather(Collectives& group, const at::Tensor& own) {
  const auto all = std::make_shared<at::Tensor>(at::stack(std::vector(group.size(), own)).contiguous());
  group.wait(group.start_gather({static_cast<std::byte*>(all->data_ptr()), all->nbytes()}, all));
  return *all;
}

at::Tensor all_to_all(Collectives& group, const at::Tensor& rows, const RowCounts& counts) {
  const ManualGradient op({rows});
  return op.result(exchanged(group, rows, counts), [&group, back = counts.reversed()](const at::Tensor& dy) {
    return Tensors{exchanged(group, dy, back)};
  });
}

}  // namespace troupe
