#include <ATen/ops/empty.h>

#include <troupe/kernels/experts/experts.hpp>
#include <troupe/kernels/matmul/cpu/loops.hpp>
#include <troupe/kernels/matmul/matmul.hpp>
#include <troupe/kernels/matmul/row_groups.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {
namespace {

// Threads take work as they go, and a busy expert's in parts of this many rows.
constexpr std::int64_t task_rows = 768;

bool is_float_on_cpu(const at::Tensor& x) { return x.is_cpu() && x.scalar_type() == at::kFloat; }

std::size_t size_of(const at::Tensor& x, int axis) { return static_cast<std::size_t>(x.size(axis)); }

at::Tensor multiply_on_cpu(const at::Tensor& x, const at::Tensor& matrices, const at::Tensor& ends) {
  at::Tensor out = at::empty({x.size(0), matrices.size(2)}, x.options());
  const std::size_t depth = size_of(x, 1), columns = size_of(out, 1);
  const std::vector<GroupRows> tasks = rows_by_group(ends, task_rows);
  const auto multiply = [&](std::size_t task) {
    const auto [group, first, count] = tasks[task];
    cpu::matmul({.left = {x.const_data_ptr<float>() + first * depth, depth, 1},
                 .right = {matrices.const_data_ptr<float>() + group * matrices.stride(0),
                           static_cast<std::size_t>(matrices.stride(1)), static_cast<std::size_t>(matrices.stride(2))},
                 .output = out.data_ptr<float>() + first * columns,
                 .output_stride = columns,
                 .rows = static_cast<std::size_t>(count),
                 .depth = depth,
                 .columns = columns,
                 .accumulate = false});
  };
  for_each_index(tasks.size(), multiply, 1);
  return out;
}

void add_gradient_on_cpu(const at::Tensor& sums, const at::Tensor& left, const at::Tensor& right,
                         const at::Tensor& ends) {
  const std::size_t rows = size_of(left, 1), columns = size_of(right, 1), bands = divide_up(rows, task_rows);
  const std::vector<GroupRows> groups = rows_by_group(ends);
  const auto add = [&](std::size_t task) {
    const auto [group, first, count] = groups[task / bands];
    const std::size_t row = task % bands * task_rows;
    cpu::matmul({.left = {left.const_data_ptr<float>() + first * rows + row, 1, rows},
                 .right = {right.const_data_ptr<float>() + first * columns, columns, 1},
                 .output = sums.data_ptr<float>() + (group * rows + row) * columns,
                 .output_stride = columns,
                 .rows = std::min<std::size_t>(task_rows, rows - row),
                 .depth = static_cast<std::size_t>(count),
                 .columns = columns,
                 .accumulate = true});
  };
  for_each_index(groups.size() * bands, add, 1);
}

}  // namespace

at::Tensor plain::grouped_product(const at::Tensor& x, const at::Tensor& matrices, const at::Tensor& ends) {
  at::Tensor out = at::empty({x.size(0), matrices.size(2)}, x.options());
  for (const auto [group, first, count] : rows_by_group(ends))
    matmul_into(out.narrow(0, first, count), x.narrow(0, first, count), matrices[group]);
  return out;
}

bool has_gpu_grouped_product(std::int64_t groups, std::int64_t depth, std::int64_t columns,
                             const at::TensorOptions& options) {
  // CUTLASS reads rows that start on multiples of 16 bytes, and LibTorch prepares the groups in one block of threads.
  const bool fits = options.dtype() == at::kBFloat16 && depth % 8 == 0 && columns % 8 == 0 && groups < 1024;
  return choose(gpu::Op::grouped_matmul, options, {.cpu = false, .gpu = fits}) == Implementation::gpu;
}

at::Tensor grouped_product(const at::Tensor& x, const at::Tensor& matrices, const at::Tensor& ends) {
  TORCH_CHECK(matrices.size(0) == ends.size(0) && matrices.size(1) == x.size(1), "grouped_product cannot multiply ",
              ends.size(0), " groups of ", x.sizes(), " by ", matrices.sizes());
  const at::Tensor rows = x.contiguous();
  if (rows.numel() > 0 && is_float_on_cpu(rows)) return multiply_on_cpu(rows, matrices, ends);
  const bool on_gpu =
      rows.numel() > 0 && has_gpu_grouped_product(ends.size(0), x.size(1), matrices.size(2), x.options());
  return (on_gpu ? gpu::grouped_product : plain::grouped_product)(rows, matrices, ends);
}

void add_grouped_gradient(const at::Tensor& sums, const at::Tensor& left, const at::Tensor& right,
                          const at::Tensor& ends) {
  TORCH_CHECK(sums.sizes() == at::IntArrayRef({ends.size(0), left.size(1), right.size(1)}) && sums.is_contiguous(),
              "add_grouped_gradient cannot put ", left.sizes(), " and ", right.sizes(), " into ", sums.sizes());
  if (is_float_on_cpu(left)) return add_gradient_on_cpu(sums, left.contiguous(), right.contiguous(), ends);
  for (const auto [group, first, count] : rows_by_group(ends))
    matmul_into(sums[group], left.narrow(0, first, count).t(), right.narrow(0, first, count), /*accumulate=*/true);
}

}  // namespace troupe
