#include <numeric>

#include <ATen/ops/cat.h>
#include <ATen/ops/logaddexp.h>
#include <ATen/ops/zeros.h>

#include <troupe/kernels/autograd.hpp>
#include <troupe/kernels/gpu/flash.hpp>

namespace troupe::gpu {
namespace {

/// Whether the window hides nothing from any row of the tree.
bool fits(const PromptTree& tree, std::int64_t window) {
  const std::vector<std::int64_t>& lengths = tree.completion_lengths;
  return tree.prompt_length + (lengths.empty() ? 0 : std::ranges::max(lengths)) <= window;
}

/// Every prompt and completion attends to itself. Then the completions of each prompt, together, attend to it.
struct Plan : torch::CustomClassHolder {
  Plan(std::span<const PromptTree> trees, HeadShape heads, at::Device device) : shape(heads) {
    std::vector<std::int64_t> in_prompts, in_completions;
    for (const auto& [prompt, lengths] : trees) {
      own.add(prompt, prompt);
      for (const std::int64_t length : lengths) {
        if (length > 0) own.add(length, length);
      }
      const std::int64_t completions = std::reduce(lengths.begin(), lengths.end());
      if (completions > 0) shared.add(completions, prompt);
      for (std::int64_t i = 0; completions > 0 && i < prompt + completions; ++i) {
        (i < prompt ? in_prompts : in_completions).push_back(rows + i);
      }
      rows += prompt + completions;
    }
    own.send_to(device);
    if (shared.empty()) return;
    shared.send_to(device);
    prompt_rows = upload<std::int64_t>(in_prompts, at::kLong, device);
    completion_rows = upload<std::int64_t>(in_completions, at::kLong, device);
  }

  at::Tensor of_prompts(const at::Tensor& x) const { return x.index_select(0, prompt_rows); }
  at::Tensor of_completions(const at::Tensor& x, int axis = 0) const { return x.index_select(axis, completion_rows); }

  HeadShape shape;
  std::int64_t rows = 0;
  Flash own{/*causal=*/true}, shared{/*causal=*/false};
  at::Tensor prompt_rows, completion_rows;
};

/// The two results merge by their log-sum-exp.
struct Attention : torch::autograd::Function<Attention> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& qkv, const c10::intrusive_ptr<Plan>& plan) {
    const auto [q, k, v] = split_rows(qkv, plan->shape);
    const auto [output, log_sum] = plan->own.forward(q, k, v);
    if (!plan->shared.empty()) {
      const auto [part, part_log_sum] =
          plan->shared.forward(plan->of_completions(q), plan->of_prompts(k), plan->of_prompts(v));
      const auto own_log_sum = plan->of_completions(log_sum, 1);
      const auto share = part_log_sum.sub(own_log_sum).sigmoid_().t().unsqueeze(-1);
      output.index_copy_(0, plan->completion_rows,
                         widened(plan->of_completions(output)).lerp_(widened(part), share).to(part.scalar_type()));
      log_sum.index_copy_(1, plan->completion_rows, at::logaddexp(own_log_sum, part_log_sum));
    }
    auto result = output.reshape({qkv.size(0), -1});
    context->save_for_backward({qkv, result, log_sum});
    context->saved_data["plan"] = c10::IValue::make_capsule(plan);
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto saved = context->get_saved_variables();
    const auto plan = c10::static_intrusive_pointer_cast<Plan>(context->saved_data["plan"].toCapsule());
    const auto [q, k, v] = split_rows(saved[0], plan->shape);
    const auto output = saved[1].view(q.sizes()), doutput = grads[0].contiguous().view(q.sizes());
    const auto [dq, dk, dv] = plan->own.backward(doutput, q, k, v, output, saved[2]);
    if (!plan->shared.empty()) {
      const auto [part_q, part_k, part_v] =
          plan->shared.backward(plan->of_completions(doutput), plan->of_completions(q), plan->of_prompts(k),
                                plan->of_prompts(v), plan->of_completions(output), plan->of_completions(saved[2], 1));
      dq.index_add_(0, plan->completion_rows, part_q);
      dk.index_add_(0, plan->prompt_rows, part_k);
      dv.index_add_(0, plan->prompt_rows, part_v);
    }
    return {at::cat({dq, dk, dv}, 1).flatten(1), {}};
  }
};

/// Flash attention counts a window back from a sequence's last key, so completions of different lengths cannot share
/// their prompt's keys. Each gets a copy of those that it sees, in front of its own.
struct WindowPlan : torch::CustomClassHolder {
  WindowPlan(std::span<const PromptTree> trees, HeadShape heads, at::Device device, std::int64_t window)
      : shape(heads), flash(/*causal=*/true, window) {
    std::vector<std::int64_t> keys;
    const auto add = [&](std::int64_t prompt_end, std::int64_t shared, std::int64_t length) {
      if (length == 0) return;
      flash.add(length, shared + length);
      for (std::int64_t row = prompt_end - shared; row < prompt_end; ++row) keys.push_back(row);
      for (std::int64_t i = 0; i < length; ++i) keys.push_back(rows++);
    };
    for (const auto& [prompt, lengths] : trees) {
      add(rows, 0, prompt);
      const std::int64_t prompt_end = rows;
      for (const std::int64_t length : lengths) add(prompt_end, std::min(prompt, window - 1), length);
    }
    flash.send_to(device);
    key_rows = upload<std::int64_t>(keys, at::kLong, device);
  }

  at::Tensor copied(const at::Tensor& x) const { return x.index_select(0, key_rows); }
  /// The gradient of `x` from that of its copies.
  at::Tensor summed(const at::Tensor& x, const at::Tensor& dcopies) const {
    return at::zeros(x.sizes(), x.options().dtype(at::kFloat))
        .index_add_(0, key_rows, widened(dcopies))
        .to(x.scalar_type());
  }

  HeadShape shape;
  std::int64_t rows = 0;
  Flash flash;
  at::Tensor key_rows;
};

/// It keeps no copies for the backward pass, and makes them again.
struct WindowAttention : torch::autograd::Function<WindowAttention> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& qkv,
                            const c10::intrusive_ptr<WindowPlan>& plan) {
    const auto [q, k, v] = split_rows(qkv, plan->shape);
    const auto [output, log_sum] = plan->flash.forward(q, plan->copied(k), plan->copied(v));
    auto result = output.reshape({qkv.size(0), -1});
    context->save_for_backward({qkv, result, log_sum});
    context->saved_data["plan"] = c10::IValue::make_capsule(plan);
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto saved = context->get_saved_variables();
    const auto plan = c10::static_intrusive_pointer_cast<WindowPlan>(context->saved_data["plan"].toCapsule());
    const auto [q, k, v] = split_rows(saved[0], plan->shape);
    const auto [dq, dk, dv] = plan->flash.backward(grads[0].contiguous().view(q.sizes()), q, plan->copied(k),
                                                   plan->copied(v), saved[1].view(q.sizes()), saved[2]);
    return {at::cat({dq, plan->summed(k, dk), plan->summed(v, dv)}, 1).flatten(1), {}};
  }
};

template <class Function>
TreeAttention following(const auto& plan) {
  return [plan](const at::Tensor& qkv) {
    TORCH_CHECK(qkv.size(0) == plan->rows, "tree_attention needs trees of ", qkv.size(0), " rows, got ", plan->rows);
    return Function::apply(qkv.contiguous(), plan);
  };
}

}  // namespace

bool has_flash_attention(HeadShape shape, const at::TensorOptions& options) {
  return runs(Op::flash_attention, options.device()) && options.dtype() == at::kBFloat16 && shape.head_dim % 8 == 0 &&
         shape.head_dim <= 256;
}

TreeAttention plan_tree_attention(std::span<const PromptTree> trees, HeadShape shape, at::Device device,
                                  std::int64_t window) {
  if (std::ranges::all_of(trees, [&](const PromptTree& tree) { return fits(tree, window); })) {
    return following<Attention>(c10::make_intrusive<Plan>(trees, shape, device));
  }
  return following<WindowAttention>(c10::make_intrusive<WindowPlan>(trees, shape, device, window));
}

}  // namespace troupe::gpu
