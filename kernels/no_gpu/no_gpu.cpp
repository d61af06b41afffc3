// This takes the place of the gpu folders in a build without CUDA. All memory is the host's, and no kernel is ever
// chosen.

#include <ATen/ops/from_blob.h>

#include <troupe/io/error.hpp>
#include <troupe/kernels/attention/attention.hpp>
#include <troupe/kernels/delta_rule/delta_rule.hpp>
#include <troupe/kernels/experts/experts.hpp>
#include <troupe/kernels/gpu/device.hpp>
#include <troupe/kernels/gpu/group.hpp>
#include <troupe/kernels/gpu/memory.hpp>
#include <troupe/kernels/gpu/simt/checksum.hpp>
#include <troupe/kernels/head/head.hpp>
#include <troupe/kernels/matmul/matmul.hpp>
#include <troupe/kernels/pointwise/pointwise.hpp>
#include <troupe/kernels/sampling/sampling.hpp>

namespace troupe::gpu {
namespace {

[[noreturn]] void unreachable() { throw Error("internal error: a build without CUDA was asked to use a GPU"); }

}  // namespace

const Driver* driver() { return nullptr; }

const Inventory& inventory() {
  static const Inventory none{.problem = "this build of Troupe has no CUDA. Build it with TROUPE_BACKEND=cuda"};
  return none;
}

bool runs(Op, c10::Device) { return false; }
std::vector<std::string> open(c10::Device) { return {}; }
void bind_thread(c10::Device, Priority) {}
void synchronize(c10::Device) {}
void release_cached(c10::Device) {}

at::Tensor borrow(std::span<const std::byte> bytes, at::ScalarType type) {
  const auto count = static_cast<std::int64_t>(bytes.size() / at::elementSize(type));
  return at::from_blob(const_cast<std::byte*>(bytes.data()), {count}, type);
}

at::Tensor upload(std::span<const std::byte> bytes, at::ScalarType type, at::Device) {
  return borrow(bytes, type).clone();
}

void copy(const at::Tensor& to, const at::Tensor& from) { to.copy_(from); }
void copy_together(const std::function<void()>& copies) { copies(); }

// A host without a GPU may still receive the buckets of one.
std::vector<std::uint64_t> checksums(std::span<const std::span<const std::byte>> pieces) {
  return simt::Checksums::on_host(pieces);
}

c10::Device device_at(std::size_t) { unreachable(); }
const DeviceInfo& info(c10::Device) { unreachable(); }
Verdicts check_kernels(c10::Device, const CheckOptions&) { unreachable(); }
std::string why_not_shared(c10::Device, const std::string&) { unreachable(); }
// NOLINTNEXTLINE(performance-unnecessary-value-param): the real one keeps the options.
std::unique_ptr<Collectives> join_group(GroupOptions, c10::Device) { unreachable(); }
std::shared_ptr<std::byte> allocate(at::Device, std::size_t) { unreachable(); }
at::Tensor pinned_bytes(at::Device, std::size_t) { unreachable(); }

at::Tensor rms_norm(const at::Tensor&, const at::Tensor&, double) { unreachable(); }
at::Tensor swiglu(const at::Tensor&) { unreachable(); }
at::Tensor rotate(const at::Tensor&, const at::Tensor&, const at::Tensor&, HeadShape, float) { unreachable(); }
void matmul_into(const at::Tensor&, const at::Tensor&, const at::Tensor&, bool) { unreachable(); }
at::Tensor grouped_product(const at::Tensor&, const at::Tensor&, const at::Tensor&) { unreachable(); }
CachedDeltaRule plan_cached_delta_rule(const PagedBatch&, DeltaShape, at::Device) { unreachable(); }
ForestAttention plan_forest_attention(std::span<const Segment>, HeadShape, at::Device, std::int64_t, bool) {
  unreachable();
}
PagedAttention plan_paged_attention(const PagedBatch&, HeadShape, at::Device, PagedLibraries, std::int64_t) {
  unreachable();
}
bool has_flashinfer(HeadShape, const at::TensorOptions&) { unreachable(); }
std::string why_no_tiles(std::int64_t, c10::ScalarType, c10::Device) { unreachable(); }
HeadOptions::Method head_method(const at::Tensor&, const at::Tensor&, bool) { unreachable(); }
TokenScores linear_cross_entropy(const at::Tensor&, const at::Tensor&, const at::Tensor&, double, HeadGradient*,
                                 const VocabularyShard&, const HeadOptions&) {
  unreachable();
}
at::Tensor draw_tokens(const at::Tensor&, const at::Tensor&) { unreachable(); }

}  // namespace troupe::gpu
