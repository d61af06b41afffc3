// LibTorch's ops on the simulated device: memory and views here, and all others on the CPU.

#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "device.hpp"
#include "flash.hpp"
#include <troupe/io/error.hpp>
#include <troupe/kernels/gpu/device.hpp>

namespace troupe::simulator {
namespace {

/// Within an op, whose copies to the CPU and back are no part of what is simulated.
thread_local bool within_op = false;

at::Tensor empty(at::IntArrayRef shape, std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                 std::optional<at::Device> device, std::optional<bool> /*pinned*/,
                 std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_generic(shape, &allocator(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides, std::optional<at::ScalarType> type,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                         std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_strided_generic(
      shape, strides, &allocator(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::dtype_or_default(type));
}

/// Only of an output that has no values yet.
const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef shape, std::optional<at::MemoryFormat> /*format*/) {
  if (self.sizes() != shape) {
    self.unsafeGetTensorImpl()->set_storage_keep_dtype(at::empty(shape, self.options()).storage());
    self.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  }
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the signature of ATen's resize_.
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const auto copy = [target = host_view(to), source = host_view(from)] {
    const c10::InferenceMode any_tensor;
    target.copy_(source);
    return true;
  };
  const at::Device device = to.is_cpu() ? from.device() : to.device();
  if (within_op || to.numel() == 0) {
    copy();
  } else if (!from.is_cpu() && !to.is_cpu()) {
    perform(device, copy);
  } else if (non_blocking && recording() == nullptr && is_pinned((to.is_cpu() ? to : from).const_data_ptr())) {
    enqueue(gpu::current_stream(device), copy);
  } else {
    note_wait("a copy with the host");
    perform(device, copy);
  }
  return to;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, to.is_cpu() ? to.resize_(from.sizes()) : resize(to, from.sizes(), {}), false);
}

/// CUDA's rule: one device, but for single numbers on the CPU.
at::Device device_of(const c10::OperatorHandle& op, const torch::jit::Stack& arguments) {
  std::optional<at::Device> device;
  const auto note = [&](const at::Tensor& tensor) {
    if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0)) return;
    if (tensor.is_cpu() || tensor.device() != device.value_or(tensor.device())) {
      throw Error("{} got tensors on several devices", op.schema().name());
    }
    device = tensor.device();
  };
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) note(argument.toTensor());
    if (argument.isTensorList()) std::ranges::for_each(argument.toTensorVector(), note);
  }
  return device.value_or(at::Device(device_type, 0));
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const std::shared_ptr<void> ending(nullptr, [was = std::exchange(within_op, true)](void*) { within_op = was; });
  const std::string& name = op.schema().name();
  if (name == "aten::_flash_attention_forward") return flash_forward(stack);
  if (name == "aten::_flash_attention_backward") return flash_backward(stack);
  at::native::cpu_fallback(op, &stack, /*error_on_views=*/true);
}

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto first = stack->end() - std::ssize(op.schema().arguments());
  const torch::jit::Stack arguments(first, stack->end());
  stack->erase(first, stack->end());
  // The size or the value of their result is the host's to know.
  for (const char* waiting : {"aten::_local_scalar_dense", "aten::masked_select", "aten::nonzero", "aten::equal"}) {
    if (op.schema().name() == waiting) note_wait(waiting);
  }
  catch_up(device_of(op, arguments));
  torch::jit::Stack results = arguments;
  run_on_cpu(op, results);
  stack->insert(stack->end(), results.begin(), results.end());
  if (recording() == nullptr) return;
  recording()->emplace_back([op, arguments, results] {
    torch::jit::Stack again = arguments;
    run_on_cpu(op, again);
    for (std::size_t i = 0; i < again.size(); ++i) results[i].toTensor().copy_(again[i].toTensor());
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {  // NOLINT
  install();
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  // LibTorch's own version for any device would wait for the sizes of the groups.
  library.impl("_grouped_mm", torch::CppFunction::makeFromBoxedFunction<&fall_back>());
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {  // NOLINT
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

}  // namespace troupe::simulator
