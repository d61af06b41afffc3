// Each kernel is compared with its twin, which runs on the CPU in double precision. No size is a multiple of a tile,
// and the logits lie far below 0, where padding that is counted would show.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <troupe/io/error.hpp>
#include <troupe/kernels/attention/gpu/flash.hpp>
#include <troupe/kernels/delta_rule/delta_rule.hpp>
#include <troupe/kernels/experts/experts.hpp>
#include <troupe/kernels/head/head.hpp>
#include <troupe/kernels/matmul/matmul.hpp>
#include <troupe/kernels/pointwise/pointwise.hpp>

namespace troupe::gpu {
namespace {

class Checks {
 public:
  Checks(at::Device device, at::ScalarType type) : device_(device), type_(type) {}

  void run(Op op) {
    const bool narrow = type_ == at::kBFloat16;
    switch (op) {
      case Op::rms_norm:
        for (const std::int64_t width : {1048, 37}) {
          compare([](const Tensors& x) { return gpu::rms_norm(x[0], x[1], 1e-5); },
                  [](const Tensors& x) { return plain::rms_norm(x[0], x[1], 1e-5); },
                  {random({515, width}), random({width})});
        }
        return;
      case Op::swiglu:
        for (const std::int64_t width : {136, 37}) {
          compare([](const Tensors& x) { return gpu::swiglu(x[0]); },
                  [](const Tensors& x) { return plain::swiglu(x[0]); }, {random({19, 2 * width}, 30)});
        }
        return;
      case Op::rope:
        rope({7, 1, 128}, 64);
        rope({4, 2, 10}, 5);
        return rope({2, 1, 72}, 9);
      case Op::matmul:
        return narrow ? matmul() : void();
      case Op::grouped_matmul:
        return narrow ? grouped_matmul() : void();
      case Op::flash_attention:
        return narrow ? flash_attention() : void();
      case Op::cudnn_attention:
        return narrow ? cudnn_attention() : void();
      case Op::paged_attention:
        for (const HeadShape shape : {HeadShape{7, 1, 128}, HeadShape{4, 2, 20}, HeadShape{3, 1, 576}})
          paged_attention(shape);
        return;
      case Op::flashinfer:
        for (const HeadShape shape : {HeadShape{7, 1, 128}, HeadShape{6, 2, 64}, HeadShape{2, 2, 256}}) {
          if (narrow) flashinfer(shape);
        }
        return;
      case Op::delta_rule:
        return delta_rule({2, 4, 20, 40, 4});
      case Op::sliced_head:
        return head(HeadOptions::Method::slices, 37, 1031, 44);
      case Op::hopper_head:
        // Each multiprocessor gets more than two tiles, and they are deeper than the stages reach, so that all of them
        // go round.
        return narrow ? head(HeadOptions::Method::tiles, 300, 200 * info(device_).multiprocessors + 531, 456) : void();
      case Op::sampling:
        return narrow ? void() : sampling();
      case Op::checksum:
        return narrow ? void() : checksum();
      case Op::graphs:
        return graph();
    }
  }

 private:
  /// Returns a tensor on the CPU in double precision, with values that the type holds exactly.
  at::Tensor random(at::IntArrayRef shape, double scale = 1) {
    return at::randn(shape, generator_).mul_(scale).to(type_).to(at::kDouble);
  }

  at::Tensor there(const at::Tensor& x) const { return x.to(type_).to(device_); }

  void expect(const at::Tensor& got, const at::Tensor& wanted, std::string_view what, double tolerance = 0) const {
    if (tolerance == 0) tolerance = type_ == at::kFloat ? 1e-4 : 0.02;
    const auto error = got.cpu().to(at::kDouble).sub(wanted).abs().max().div(wanted.abs().max()).item<double>();
    if (got.sizes() == wanted.sizes() && error <= tolerance) return;
    throw Error("in {}, {} is off by {:.2g} of its largest value", c10::toString(type_), what, error);
  }

  void compare(const TensorFunction& kernel, const TensorFunction& twin, const Tensors& inputs) {
    Tensors sent;
    for (const at::Tensor& input : inputs) {
      sent.push_back(there(input).requires_grad_());
      input.requires_grad_();
    }
    const auto got = kernel(sent), wanted = twin(inputs), direction = random(wanted.sizes());
    expect(got.detach(), wanted.detach(), "the result");
    got.backward(there(direction));
    wanted.backward(direction);
    for (std::size_t i = 0; i < inputs.size(); ++i) expect(sent[i].grad(), inputs[i].grad(), "the gradient");
  }

  void rope(HeadShape shape, std::int64_t pairs) {
    const auto angles = random({19, pairs}).to(at::kFloat), cos = angles.cos(), sin = angles.sin();
    compare([&](const Tensors& x) { return rope_by(rotate, x[0], cos.to(device_), sin.to(device_), shape); },
            [&](const Tensors& x) { return plain::rope(x[0], cos, sin, shape); }, {random({19, shape.qkv_width()})});
  }

  void matmul() {
    const auto left = random({37, 131}), right = random({131, 59});
    for (int layout = 0; layout < 4; ++layout) {
      const auto stored = [&](const at::Tensor& x, bool by_column) {
        return by_column ? there(x.t().contiguous()).t() : there(x);
      };
      const auto out = at::ones({37, 64}, device_).narrow(1, 0, 59);
      gpu::matmul_into(out, stored(left, layout % 2 == 1), stored(right, layout >= 2), /*accumulate=*/layout > 0);
      expect(out, left.mm(right).add(layout > 0 ? 1 : 0), "the product", 1e-4);
    }
  }

  /// Some groups are empty, and the matrices lie as those of the forward pass do and as those of the backward pass.
  void grouped_matmul() {
    const auto x = random({301, 136}), matrices = random({6, 136, 72});
    const auto ends = at::tensor({0, 1, 1, 20, 301, 301}, at::kInt);
    for (const at::Tensor& stored : {there(matrices), there(matrices.mT().contiguous()).mT()})
      expect(gpu::grouped_product(there(x), stored, ends.to(device_)), plain::grouped_product(x, matrices, ends),
             "the product");
  }

  static std::vector<Segment> small_forest() {
    return {{no_parent, 0, 131, 0}, {0, 131, 1, 131}, {0, 132, 70, 131}, {no_parent, 202, 5, 0}, {1, 207, 2, 132}};
  }

  void forest_attention(const std::vector<Segment>& forest, HeadShape shape, std::int64_t window, bool with_cudnn) {
    compare(
        [&](const Tensors& x) { return gpu::plan_forest_attention(forest, shape, device_, window, with_cudnn)(x[0]); },
        [&](const Tensors& x) { return plain::forest_attention(x[0], forest, shape, window); },
        {random({forest.back().end_row(), shape.qkv_width()})});
  }

  void cudnn_attention() {
    for (const HeadShape shape : {HeadShape{7, 1, 128}, HeadShape{2, 2, 64}})
      forest_attention(small_forest(), shape, no_window, /*with_cudnn=*/true);
    // This group passes the least bounds of a graph, in its sequences and in its queries.
    std::vector<Segment> group{{.rows = 9}};
    while (group.size() < 36) group.push_back({0, group.back().end_row(), 31, 9});
    forest_attention(group, {4, 2, 64}, no_window, /*with_cudnn=*/true);
  }

  void flash_attention() {
    const HeadShape shape{6, 2, 64};
    // In a window this short, one key more or less shows.
    for (const std::int64_t window : {no_window, std::int64_t{5}})
      forest_attention(small_forest(), shape, window, /*with_cudnn=*/false);
    // This checks that a prefill's queries count from the last key.
    Flash flash(/*causal=*/true);
    flash.add(3, 131);
    flash.send_to(device_);
    const auto qkv = random({131, shape.qkv_width()});
    const auto [q, k, v] = split_rows(there(qkv), shape);
    expect(flash.forward(q.slice(0, 128), k, v)[0].flatten(1),
           plain::forest_attention(qkv, std::vector<Segment>{{.rows = 131}}, shape).slice(0, 128),
           "a chunk of a prompt");
  }

  void paged_attention(HeadShape shape) {
    constexpr std::int32_t prompt = 37, own = 18;
    PagedBatch all{.page_table = {5, 0, 3, 1, 4}};
    for (std::int32_t i = 1; i <= prompt; ++i) all.rows.push_back({{}, {0, i}});
    for (std::int32_t i = 1; i <= own; ++i) all.rows.push_back({{0, prompt}, {3, i}});
    const auto qkv = random({prompt + own, shape.qkv_width()}, 2);
    const std::vector<Segment> sequence{{.rows = prompt + own}};
    const auto wanted = plain::forest_attention(qkv, sequence, shape);
    const KvPages cache = make_kv_pages(1, 6, shape, at::dtype(type_).device(device_)).front();
    for (const at::Tensor& unused : {cache.keys, cache.values}) unused.fill_(NAN);
    expect(gpu::plan_paged_attention(all, shape, device_, {})(there(qkv), cache), wanted, "a large batch");
    // Alone, its tokens are split among blocks.
    const PagedBatch last{all.page_table, {all.rows.back()}};
    expect(gpu::plan_paged_attention(last, shape, device_, {})(there(qkv.slice(0, -1)), cache), wanted.slice(0, -1),
           "one row");
    constexpr std::int64_t window = own + 3;
    expect(gpu::plan_paged_attention(last, shape, device_, {}, window)(there(qkv.slice(0, -1)), cache),
           plain::forest_attention(qkv, sequence, shape, window).slice(0, -1), "a window");
  }

  /// More rows share a prompt than one block takes, and both the prompt and the completion are cut into chunks.
  void flashinfer(HeadShape shape) {
    constexpr std::int32_t prompt = 149, own = 135, prompt_pages = 10, pages = 19, last = 11;
    PagedBatch all;
    for (std::int32_t i = 0; i < pages; ++i) all.page_table.push_back(7 * i % pages);
    for (std::int32_t i = 1; i <= prompt; ++i) all.rows.push_back({{}, {0, i}});
    for (std::int32_t i = 1; i <= own; ++i) all.rows.push_back({{0, prompt}, {prompt_pages, i}});
    const auto qkv = random({prompt + own, shape.qkv_width()}, 2);
    const auto wanted = plain::forest_attention(qkv, std::vector<Segment>{{.rows = prompt + own}}, shape);
    const KvPages cache = make_kv_pages(1, pages, shape, at::dtype(type_).device(device_)).front();
    for (const at::Tensor& unused : {cache.keys, cache.values}) unused.fill_(NAN);
    const auto attend = [&](const PagedBatch& batch, const at::Tensor& rows) {
      return gpu::plan_paged_attention(batch, shape, device_, {.flashinfer = true})(there(rows), cache);
    };
    expect(attend(all, qkv), wanted, "a large batch");
    for (const std::int64_t count : {last, 1}) {
      expect(attend({all.page_table, {all.rows.end() - count, all.rows.end()}}, qkv.slice(0, -count)),
             wanted.slice(0, -count), "a small batch");
    }
  }

  /// Checks a prompt in chunks beside a short one, and then runs that fork from the first and go on in the second.
  void delta_rule(DeltaShape shape) {
    const DeltaStates states = make_delta_states(4, shape, device_), exact = make_delta_states(4, shape, at::kCPU);
    for (const at::Tensor& unused : {states.recent, states.matrices}) unused.fill_(NAN);
    const auto filter = random({shape.qkv_width(), shape.taps});
    for (const PagedBatch& batch : {PagedBatch{.runs = {{0, 70, no_state, 2}, {70, 2, no_state, 0}}},
                                    PagedBatch{.runs = {{0, 1, 2, 1}, {1, 17, 2, 3}, {18, 1, 0, 0}}},
                                    PagedBatch{.runs = {{0, 1, 1, 1}, {1, 1, 3, 3}}}}) {
      const std::int64_t rows = batch.runs.back().first_row + batch.runs.back().rows;
      const DeltaInput input{random({rows, shape.qkv_width()}), filter,
                             random({rows, shape.value_heads}, 0.1).abs().neg(),
                             random({rows, shape.value_heads}).sigmoid()};
      const DeltaInput sent{there(input.qkv), there(filter), input.log_decay.to(device_, at::kFloat),
                            input.beta.to(device_, at::kFloat)};
      expect(gpu::plan_cached_delta_rule(batch, shape, device_)(sent, states),
             plain::cached_delta_rule(input, exact, batch.runs, shape), "the output");
    }
  }

  void head(HeadOptions::Method method, std::int64_t rows, std::int64_t vocabulary, std::int64_t width) {
    const auto hidden = random({rows, width}), weight = random({vocabulary, width}, 3 / std::sqrt(width));
    hidden.select(1, 0).fill_(8);
    weight.select(1, 0).fill_(-8);
    const auto targets = at::randint(vocabulary, {rows}, generator_, at::kLong), direction = random({2, rows});
    targets[0] = vocabulary - 1;
    const auto loss = [&](std::int64_t, const TokenScores& scores) {
      return at::stack({scores.logprob, scores.entropy}).mul(direction.to(scores.logprob.options())).sum();
    };
    HeadGradient wanted{loss, at::zeros_like(weight)}, got{loss, at::zeros(weight.sizes(), device_)};
    const TokenScores exact = plain::linear_cross_entropy(hidden, weight, targets, 1.5, &wanted);
    const TokenScores scores =
        gpu::linear_cross_entropy(there(hidden), there(weight), targets.to(device_), 1.5, &got, {},
                                  {method, /*slice_values=*/rows * vocabulary / 2, /*band_bytes=*/512 * width});
    expect(scores.logprob, exact.logprob, "the log-prob", 2e-4);
    expect(scores.entropy, exact.entropy, "the entropy", 2e-4);
    // In the first column large terms cancel.
    expect(got.hidden.slice(1, 1), wanted.hidden.slice(1, 1), "the gradient of the hidden states");
    expect(got.weight.slice(1, 1), wanted.weight.slice(1, 1), "the gradient of the weight");
  }

  void sampling() {
    const auto logits = random({3, 2051}, 5).sub(100).to(at::kFloat);
    std::vector<DrawOrder> orders;
    for (const Distribution from : {Distribution{1.3}, {0}, {0.7, 5}, {1, 0, 0.8}, {1.5, 40, 0.9, 0.1}}) {
      for (const double uniform : {0.07, 0.83}) orders.push_back({std::ssize(orders) % 3, from, uniform});
    }
    const at::Tensor sent = upload<DrawOrder>(orders, at::kByte, device_);
    const std::vector<Draw> got = draws_on_host(gpu::draw_tokens(logits.to(device_), sent)),
                            wanted = troupe::draw_tokens(logits, orders);
    for (std::size_t i = 0; i < got.size(); ++i) {
      if (got[i].token == wanted[i].token && std::abs(got[i].logprob - wanted[i].logprob) < 1e-4) continue;
      throw Error("it draws token {} at {} for {} at {}", got[i].token, got[i].logprob, wanted[i].token,
                  wanted[i].logprob);
    }
  }

  void checksum() {
    const auto bytes = at::randint(256, {2'500'003}, generator_, at::kByte);
    const std::shared_ptr<std::byte> memory = allocate(device_, bytes.nbytes());
    gpu::copy(borrow({memory.get(), bytes.nbytes()}, at::kByte), bytes);
    if (gpu::checksum({memory.get(), bytes.nbytes()}) !=
        gpu::checksum({static_cast<const std::byte*>(bytes.const_data_ptr()), bytes.nbytes()})) {
      throw Error("it differs from the host's");
    }
    // Buckets on a GPU need the casts too.
    const auto values = random({100'003}), wide = there(values), narrow = there(random({100'003})).to(at::kBFloat16);
    synchronize(device_);
    copy_together([&] {
      for (const auto& [begin, end] : {std::pair(0, 5), {5, 48}, {48, 100'003}})
        gpu::copy(narrow.slice(0, begin, end), wide.slice(0, begin, end));
    });
    expect(narrow, values.to(at::kBFloat16).to(at::kDouble), "a cast");
  }

  void graph() {
    const auto matrix = random({40, 40}), later = random({3, 40}), weight = there(matrix),
               input = there(random({3, 40}));
    at::Tensor output;
    const auto work = [&] { output = input.mm(weight).add_(input); };
    work();
    const std::unique_ptr<Graph> recorded = driver()->capture(device_, work, nullptr);
    input.copy_(there(later));
    recorded->replay();
    expect(output, later.mm(matrix).add(later), "a replay");
  }

  at::Device device_;
  at::ScalarType type_;
  at::Generator generator_ = at::detail::createCPUGenerator(1);
};

}  // namespace

void compare_with_twin(Op op, c10::Device device) {
  Checks(device, at::kFloat).run(op);
  if (info(device).has_bfloat16()) Checks(device, at::kBFloat16).run(op);
}

}  // namespace troupe::gpu
