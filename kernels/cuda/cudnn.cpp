// LibTorch has an op for cuDNN's ragged attention, but in 2.11 its backward pass takes the head size for the longest
// sequence, and runs past a buffer (pytorch#186142). So Troupe builds the graphs itself.

#include <cmath>
#include <map>

#include <ATen/cudnn/Handle.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <cudnn_frontend.h>

#include <troupe/io/error.hpp>
#include <troupe/kernels/cuda/cudnn.hpp>

namespace troupe::cuda {
namespace {

namespace frontend = cudnn_frontend;
using Call = gpu::RaggedAttention;
using Type = frontend::DataType_t;
using Operand = std::shared_ptr<frontend::graph::Tensor_attributes>;

void check(frontend::error_t status, std::string_view action) {
  if (status.is_bad()) throw Error("cuDNN could not {} attention: {}", action, status.get_message());
}

std::int64_t id_of(std::size_t buffer) { return static_cast<std::int64_t>(buffer) + 1; }

class AttentionGraph {
 public:
  explicit AttentionGraph(const Call::Sizes& sizes) : sizes_(sizes) {
    graph_.set_io_data_type(Type::BFLOAT16).set_intermediate_data_type(Type::FLOAT).set_compute_data_type(Type::FLOAT);
    const auto offsets = [&](Call::Buffer buffer) { return table(buffer, sizes.sequences + 1, Type::INT64); };
    const Layout queries{sizes.queries, sizes.heads, sizes.head_dim, Type::BFLOAT16, offsets(Call::query_offsets)};
    const Layout keys{sizes.keys, sizes.kv_heads, sizes.head_dim, Type::BFLOAT16, offsets(Call::key_offsets)};
    const Layout log_sums{sizes.queries, sizes.heads, 1, Type::FLOAT, offsets(Call::log_sum_offsets)};
    const Operand q = input(Call::q, queries), k = input(Call::k, keys), v = input(Call::v, keys);
    if (sizes.is_backward) {
      // Without the totals, its float32 sums would have room for every sequence at the greatest length.
      auto options = masked<frontend::graph::SDPA_backward_attributes>();
      options.set_max_total_seq_len_q(sizes.queries).set_max_total_seq_len_kv(sizes.keys);
      const auto [dq, dk, dv] =
          graph_.sdpa_backward(q, k, v, input(Call::output, queries), input(Call::doutput, queries),
                               input(Call::log_sum, log_sums), options);
      describe(*dq, Call::dq, queries).set_output(true);
      describe(*dk, Call::dk, keys).set_output(true);
      describe(*dv, Call::dv, keys).set_output(true);
    } else {
      const auto [output, log_sum] =
          graph_.sdpa(q, k, v, masked<frontend::graph::SDPA_attributes>().set_generate_stats(true));
      describe(*output, Call::output, queries).set_output(true);
      describe(*log_sum, Call::log_sum, log_sums).set_output(true);
    }
    check(graph_.build(at::native::getCudnnHandle(), {frontend::HeurMode_t::A}), "compile");
  }

  void run(const Call& call) const {
    std::unordered_map<std::int64_t, void*> addresses;
    for (std::size_t i = 0; i < call.buffers.size() && call.buffers[i] != nullptr; ++i)
      addresses[id_of(i)] = call.buffers[i];
    const c10::DataPtr workspace = c10::cuda::CUDACachingAllocator::get()->allocate(graph_.get_workspace_size());
    // LibTorch's handle is this thread's own, and comes set to the current stream.
    check(graph_.execute(at::native::getCudnnHandle(), addresses, workspace.get()), "run");
  }

 private:
  /// A buffer is [rows, heads, width], and each sequence starts at its offset.
  struct Layout {
    std::int64_t rows, heads, width;
    Type type;
    Operand offsets;
  };

  frontend::graph::Tensor_attributes& describe(frontend::graph::Tensor_attributes& tensor, Call::Buffer buffer,
                                               const Layout& layout) const {
    const auto& [rows, heads, width, type, offsets] = layout;
    return tensor.set_uid(id_of(buffer))
        .set_data_type(type)
        .set_dim({sizes_.sequences, heads, rows, width})
        .set_stride({rows * heads * width, width, heads * width, 1})
        .set_ragged_offset(offsets);
  }

  Operand input(Call::Buffer buffer, const Layout& layout) {
    frontend::graph::Tensor_attributes tensor;
    return graph_.tensor(describe(tensor, buffer, layout));
  }

  Operand table(Call::Buffer buffer, std::int64_t entries, Type type) {
    return graph_.tensor(frontend::graph::Tensor_attributes()
                             .set_uid(id_of(buffer))
                             .set_data_type(type)
                             .set_dim({entries, 1, 1, 1})
                             .set_stride({1, 1, 1, 1}));
  }

  template <class Options>
  Options masked() {
    return Options()
        .set_attn_scale(static_cast<float>(1 / std::sqrt(sizes_.head_dim)))
        .set_causal_mask(sizes_.is_causal)
        .set_padding_mask(true)
        .set_seq_len_q(table(Call::query_counts, sizes_.sequences, Type::INT32))
        .set_seq_len_kv(table(Call::key_counts, sizes_.sequences, Type::INT32));
  }

  Call::Sizes sizes_;
  frontend::graph::Graph graph_;
};

}  // namespace

std::string cudnn_version() {
  const std::size_t version = cudnnGetVersion();
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

void attend_with_cudnn(c10::Device device, const Call& call) {
  // The graphs are never destroyed: by then the driver may have gone.
  thread_local auto* graphs = new std::map<std::pair<c10::DeviceIndex, Call::Sizes>, AttentionGraph>;
  graphs->try_emplace({device.index(), call.sizes}, call.sizes).first->second.run(call);
}

}  // namespace troupe::cuda
