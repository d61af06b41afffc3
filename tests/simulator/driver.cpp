// The words of TROUPE_SIMULATOR:
//   single, ampere     one GPU and not four; of compute capability 8.0 and not 9.0
//   unusable, dead     the driver finds none; it finds them, but nothing runs
//   host_buckets       UCX cannot move their memory
//   no_ipc             UCX can, but no process can read another's
//   crowded            another program has taken three quarters of their memory
//   wrong, crash, hang what the kernels for RoPE, SwiGLU and sampling do
//   ended              the kernel for SwiGLU gets a TERM, as if from outside
//   broken             every kernel of ours fails to launch

#include <csignal>
#include <numbers>
#include <thread>

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <ucp/api/ucp.h>

#include "communicator.hpp"
#include "cudnn.hpp"
#include "device.hpp"
#include "fibers.hpp"
#include <troupe/io/error.hpp>
#include <troupe/io/host.hpp>
#include <troupe/kernels/gpu/simt/kernels.hpp>

namespace troupe::simulator {
namespace {

constexpr double total_mib = 4096;

/// Returns the arguments with the host's addresses in place of the device's.
template <class Arguments>
Arguments for_host(const Arguments& arguments) {
  auto words = std::bit_cast<std::array<std::uint64_t, sizeof(Arguments) / 8>>(arguments);
  for (std::uint64_t& word : words) word = to_host(word);
  return std::bit_cast<Arguments>(words);
}

void run_kernel(c10::Device device, const std::function<void()>& kernel) {
  if (is_set("broken")) throw Error("no kernel image is available");
  perform(device, kernel);
}

template <class Kernel>
void run(Kernel kernel) {
  if constexpr (std::is_same_v<Kernel, simt::Rotate>) kernel.direction *= is_set("wrong") ? -1 : 1;
  if (std::is_same_v<Kernel, simt::Swiglu> && is_set("crash")) std::abort();
  if (std::is_same_v<Kernel, simt::Swiglu> && is_set("ended")) std::raise(SIGTERM);
  if (std::is_same_v<Kernel, simt::DrawTokens> && is_set("hang")) std::this_thread::sleep_for(std::chrono::hours(1));
  // A table of runs has addresses too.
  std::vector<simt::Casts::Run> runs;
  if constexpr (std::is_same_v<Kernel, simt::Casts>) {
    for (const simt::Casts::Run& one : std::span(kernel.runs, kernel.count)) runs.push_back(for_host(one));
    kernel.runs = runs.data();
  }
  const auto shared = std::make_unique<typename Kernel::Shared>();
  for (std::int64_t block = 0; block < kernel.blocks(); ++block) {
    std::memset(static_cast<void*>(shared.get()), 0xff, sizeof *shared);
    run_block(block, Kernel::threads, [&](const Thread& thread) { kernel.run(thread, *shared); });
  }
}

/// Rows of bfloat16, widened.
at::Tensor matrix_at(const void* data, std::int64_t rows, std::int64_t columns, std::int64_t stride) {
  ensure(stride >= columns, "rows do not overlap");
  return at::from_blob(const_cast<void*>(data), {rows, columns}, {stride, 1}, at::kBFloat16).to(at::kFloat);
}

/// The main loop is a product on the CPU. The epilogue is the real one, with the accumulators laid out as PTX's manual
/// draws them for wgmma.
template <class Epilogue>
void run_tiles(const Epilogue& epilogue) {
  using Tile = Epilogue::Tile;
  const auto& [hidden, weight, depth, window] = epilogue.product;
  ensure(depth % 8 == 0 && (std::bit_cast<std::uintptr_t>(hidden) | std::bit_cast<std::uintptr_t>(weight)) % 16 == 0,
         "TMA gets rows that start on 16 bytes");
  const auto down = simt::parts_of(window.rows, std::int64_t{Tile::cluster} * Tile::rows) * Tile::cluster;
  const auto across = simt::parts_of(window.columns, Tile::columns);
  const auto padded = at::zeros({down * Tile::rows, across * Tile::columns});
  padded.slice(0, 0, window.rows)
      .slice(1, 0, window.columns)
      .copy_(matrix_at(hidden, window.rows, depth, depth).mm(matrix_at(weight, window.columns, depth, depth).t()));
  const auto logits = padded.template accessor<float, 2>();
  for (int row = 0; row < down; ++row) {
    for (int column = 0; column < across; ++column) {
      run_block(column, Tile::threads, [&](const Thread& thread) {
        const int t = thread.index;
        const auto accumulators = [&](int i) {
          const int product = i / (Tile::columns / 2), at = i % (Tile::columns / 2);
          return logits[row * Tile::rows + product * 64 + t / 32 * 16 + t % 32 / 4 + at % 4 / 2 * 8]
                       [column * Tile::columns + at / 4 * 8 + t % 4 * 2 + at % 2];
        };
        epilogue.finish(thread, accumulators, row, column);
      });
    }
  }
}

/// It does for each chunk what FlashInfer's source does for a request.
void run_chunks(const simt::ChunkAttention& kernel) {
  using Table = simt::ChunkAttention;
  const std::int64_t group = kernel.heads / kernel.kv_heads, dim = kernel.head_dim, width = kernel.kv_heads * dim;
  for (int chunk = 0; chunk < kernel.chunks; ++chunk) {
    if (!reinterpret_cast<const bool*>(kernel.column(Table::is_used))[chunk]) continue;
    const auto at = [&](Table::Column which) -> std::int64_t {
      return kernel.column(which)[kernel.column(Table::index)[chunk]];
    };
    const std::int64_t rows = at(Table::rows), tokens = at(Table::tokens), pages = simt::parts_of(tokens, page_tokens);
    ensure(rows * group <= kernel.max_queries && at(Table::zero) == 0 && kernel.column(Table::tokens)[0] > 0 &&
               at(Table::first_entry) + pages <= kernel.column(Table::first_entry)[kernel.chunks],
           "a chunk fits a block, and lies within the page table");
    counts().flashinfer_tokens += tokens;
    const auto gathered = [&](const void* cache) {
      std::vector<at::Tensor> all;
      for (const std::int64_t page : std::span(kernel.page_table + at(Table::first_entry), pages))
        all.push_back(matrix_at(static_cast<const std::uint16_t*>(cache) + page * page_tokens * width, page_tokens,
                                width, width));
      return at::cat(all).narrow(0, 0, tokens).view({tokens, kernel.kv_heads, dim}).transpose(0, 1);
    };
    const std::int64_t stride = kernel.heads * dim + 2 * width, first = at(Table::first_part) * kernel.heads;
    const at::Tensor queries = matrix_at(static_cast<const std::uint16_t*>(kernel.qkv) + at(Table::first_row) * stride,
                                         rows, kernel.heads * dim, stride);
    const at::Tensor scores =
        queries.view({rows, kernel.kv_heads, group, dim}).matmul(gathered(kernel.keys).mT()).div(std::sqrt(dim));
    at::from_blob(static_cast<std::uint16_t*>(kernel.parts) + first * dim, {rows, kernel.kv_heads, group, dim},
                  at::kBFloat16)
        .copy_(scores.softmax(-1).matmul(gathered(kernel.values)));
    at::from_blob(kernel.log2_sums + first, {rows, kernel.kv_heads, group})
        .copy_(scores.logsumexp(-1).div(std::numbers::ln2));
  }
}

void run_gemm(const gpu::Gemm& gemm) {
  const auto operand = [](const gpu::Gemm::Operand& x, int rows, int columns) {
    return x.transposed ? matrix_at(x.data, rows, columns, x.stride) : matrix_at(x.data, columns, rows, x.stride).t();
  };
  ensure(gemm.c_stride >= gemm.m, "columns do not overlap");
  const auto c = at::from_blob(gemm.c, {gemm.m, gemm.n}, {1, gemm.c_stride}, at::kFloat);
  c.addmm_(operand(gemm.a, gemm.m, gemm.k), operand(gemm.b, gemm.k, gemm.n), gemm.accumulate ? 1 : 0);
}

struct Graph final : gpu::Graph {
  explicit Graph(c10::Device own) : device(own) {}

  void replay() override {
    ++counts().replays;
    catch_up(device);
    for (const auto& op : ops) op();
  }

  c10::Device device;
  Recording ops;
};

class Driver final : public gpu::Driver {
 public:
  c10::DeviceType type() const override { return device_type; }

  gpu::Inventory inventory() const override {
    gpu::Inventory found{.versions = "simulator " + environment("TROUPE_SIMULATOR")};
    if (is_set("unusable")) return {.problem = "its driver is too old"};
    for (int i = 0; i < (is_set("single") ? 1 : max_devices); ++i) {
      found.devices.push_back({"Simulated GPU", std::to_string(i), is_set("ampere") ? 80 : 90, 4, total_mib});
    }
    return found;
  }

  void make_current(c10::Device /*device*/) const override {}

  c10::Stream new_stream(c10::Device device, gpu::Priority /*priority*/) const override {
    if (is_set("dead")) throw Error("it has fallen off the bus");
    return simulator::new_stream(device);
  }

  void launch(c10::Device device, const simt::Kernel& kernel) const override {
    run_kernel(device, [kernel] { std::visit([](const auto& one) { run(for_host(one)); }, kernel.any); });
  }

  void launch(c10::Device device, const simt::HopperKernel& kernel) const override {
    ensure(!is_set("ampere"), "the Hopper kernel runs on Hopper");
    ++counts().hopper_launches;
    run_kernel(device, [kernel] { std::visit([](const auto& one) { run_tiles(for_host(one)); }, kernel.any); });
  }

  void launch(c10::Device device, const simt::ChunkAttention& kernel) const override {
    run_kernel(device, [kernel] { run_chunks(for_host(kernel)); });
  }

  void launch(c10::Device device, const gpu::RaggedAttention& call) const override {
    ensure(!is_set("ampere"), "cuDNN's ragged attention runs from Hopper on");
    run_kernel(device, [call] { run_ragged_attention({call.sizes, for_host(call.buffers)}); });
  }

  void multiply(c10::Device device, const gpu::Gemm& gemm) const override {
    run_kernel(device, [gemm] { run_gemm(for_host(gemm)); });
  }

  std::unique_ptr<gpu::Graph> capture(c10::Device device, const std::function<void()>& work,
                                      const gpu::Graph* /*sibling*/) const override {
    TORCH_CHECK_WITH(OutOfMemoryError, ++counts().captures != counts().captures_until_full, "out of memory");
    auto graph = std::make_unique<Graph>(device);
    recording() = &graph->ops;
    const std::shared_ptr<void> ending(nullptr, [](void*) { recording() = nullptr; });
    work();
    return graph;
  }

  /// The host can read this memory, so that the real UCX can move it.
  std::shared_ptr<std::byte> allocate(c10::Device /*device*/, std::size_t bytes) const override {
    const auto pages = std::make_shared<Pages>(bytes);
    return {pages, pages->bytes().data()};
  }

  MemoryType memory_type() const override { return is_set("host_buckets") ? MemoryType::cuda : MemoryType::host; }
  std::shared_ptr<void> pin(c10::Device /*device*/, std::span<std::byte> pages) const override {
    return simulator::pin(pages);
  }
  gpu::DeviceMemory memory(c10::Device device) const override { return simulator::memory(device); }
  double free_mib(c10::Device device) const override {
    return total_mib / (is_set("crowded") ? 4 : 1) - memory(device).now_mib;
  }
  void release_cached(c10::Device device) const override { reset_peak(device); }

  std::string new_group_id() const override {
    static std::atomic<int> groups = 0;
    return std::to_string(groups++);
  }

  std::unique_ptr<gpu::Communicator> connect(c10::Device /*device*/, const std::string& id, int rank,
                                             int size) const override {
    return simulator::connect(id, rank, size);
  }
};

}  // namespace
}  // namespace troupe::simulator

// The linker puts this in the place of UCX's read. Buckets in host memory are mapped, so only a GPU's are read.
decltype(ucp_get_nbx) real_read asm("__real_ucp_get_nbx"), failing_read asm("__wrap_ucp_get_nbx");

ucs_status_ptr_t failing_read(ucp_ep_h link, void* out, std::size_t size, std::uint64_t address, ucp_rkey_h key,
                              const ucp_request_param_t* params) {
  if (troupe::simulator::is_set("no_ipc")) return std::bit_cast<ucs_status_ptr_t>(std::intptr_t{UCS_ERR_IO_ERROR});
  return real_read(link, out, size, address, key, params);
}

const troupe::gpu::Driver* troupe::gpu::driver() {
  static const auto* const instance = new simulator::Driver;
  return instance;
}
