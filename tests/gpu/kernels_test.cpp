#include <catch2/generators/catch_generators_all.hpp>

#include "support/forests.hpp"
#include "support/gpu.hpp"
#include "support/ranks.hpp"
#include "support/tensors.hpp"
#include <troupe/kernels/attention/attention.hpp>
#include <troupe/kernels/delta_rule/delta_rule.hpp>
#include <troupe/kernels/gpu/device.hpp>
#include <troupe/kernels/gpu/memory.hpp>
#include <troupe/kernels/head/head.hpp>
#include <troupe/kernels/matmul/matmul.hpp>
#include <troupe/kernels/pointwise/pointwise.hpp>
#include <troupe/kernels/sampling/sampling.hpp>

using namespace troupe;
using test::random_int;
using Method = gpu::HeadOptions::Method;

namespace {

double error_of(const at::Tensor& got, const at::Tensor& expected) { return test::relative_error(got.cpu(), expected); }

struct Fixture {
  /// Runs the body for several seeds, in both types.
  void each_case(const std::function<void()>& body, int seeds = 6) {
    for (int seed = 0; seed < seeds; ++seed) {
      type = seed % 2 == 1 && gpu::info(device).has_bfloat16() ? at::kBFloat16 : at::kFloat;
      CAPTURE(seed, type);
      at::manual_seed(seed);
      body();
    }
  }

  /// Returns a tensor on the CPU in double precision, with values that the type holds exactly.
  at::Tensor random(at::IntArrayRef shape, double scale = 1) const {
    return at::randn(shape).mul(scale).to(type).to(at::kDouble);
  }
  at::Tensor there(const at::Tensor& x) const { return x.to(type).to(device); }
  double tolerance() const { return type == at::kFloat ? 3e-5 : 0x1p-6; }

  /// In double precision on the CPU an op is its twin, with autograd's own gradients.
  void check_against_twin(const std::function<at::Tensor(const Tensors&)>& op, const Tensors& inputs) const {
    Tensors sent;
    for (const auto& input : inputs) {
      sent.push_back(there(input).requires_grad_());
      input.requires_grad_();
    }
    const auto got = op(sent), expected = op(inputs), direction = random(expected.sizes());
    CHECK(error_of(got, expected) < tolerance());
    got.backward(there(direction));
    expected.backward(direction);
    for (std::size_t i = 0; i < inputs.size(); ++i) CHECK(error_of(sent[i].grad(), inputs[i].grad()) < tolerance());
  }

  static HeadShape random_heads() {
    const auto kv_heads = random_int(1, 3);
    return {kv_heads * random_int(1, 9), kv_heads, std::array{8, 24, 64, 128, 256}[random_int(0, 4)]};
  }

  bool can_run(Method method) const {
    return method > Method::tall_tiles || gpu::why_no_tiles(8, type, device).empty();
  }

  /// Against LibTorch's log_softmax of the whole logits. Shard r has method `methods[r]`.
  void check_head(const at::Tensor& hidden, const at::Tensor& weight, const std::vector<Method>& methods) const {
    if (!std::ranges::all_of(methods, [&](Method method) { return can_run(method); })) return;
    const std::int64_t rows = hidden.size(0), vocabulary = weight.size(0), shards = std::ssize(methods);
    const auto targets = at::randint(vocabulary, {rows}, at::kLong), direction = at::randn({2, rows});
    const double temperature = at::rand({1}).item<double>() + 0.5;
    const auto loss = [&](std::int64_t, const TokenScores& scores) {
      return at::stack({scores.logprob, scores.entropy}).mul(direction.to(scores.logprob.device())).sum();
    };
    const auto h = hidden.clone().requires_grad_(), w = weight.clone().requires_grad_();
    const auto all = h.mm(w.t()).div(temperature).log_softmax(-1);
    const TokenScores expected{all.gather(1, targets.unsqueeze(1)).squeeze(1), all.exp().mul(all).sum(-1).neg()};
    loss(0, expected).backward();

    const std::int64_t slice_values = rows * random_int(1, 1200), largest = (vocabulary + shards - 1) / shards;
    Tensors shared(shards), scores(shards), dhidden(shards), dweight(shards);
    std::barrier meeting(shards);
    test::on_each_rank(shards, [&](std::size_t rank) {
      gpu::bind_thread(device);
      const auto gather = [&](const at::Tensor& own) {
        shared[rank] = own.cpu();
        meeting.arrive_and_wait();
        return at::stack(shared).to(device);
      };
      const std::int64_t first = static_cast<std::int64_t>(rank) * largest;
      const auto own = there(weight.slice(0, first, first + largest));
      HeadGradient gradient{loss, at::ones_like(own, at::kFloat)};
      const auto [logprob, entropy] =
          gpu::linear_cross_entropy(there(hidden), own, targets.to(device), temperature, &gradient,
                                    shards > 1 ? VocabularyShard{first, largest, gather} : VocabularyShard{},
                                    {methods[rank], slice_values, /*band_bytes=*/1});
      scores[rank] = at::stack({logprob, entropy}).cpu();
      dhidden[rank] = gradient.hidden.cpu().to(at::kDouble);
      dweight[rank] = gradient.weight.cpu().sub(1);
    });
    for (const at::Tensor& got : scores) {
      CHECK(error_of(got[0], expected.logprob) < 1e-4);
      CHECK(got[1].sub(expected.entropy).abs().max().item<double>() < 1e-3);
    }
    if (methods.front() == methods.back()) CHECK(scores.front().equal(scores.back()));
    // It leaves out the first column, which may hold a large offset, whose terms cancel.
    CHECK(error_of(at::stack(dhidden).sum(0).slice(1, 1), h.grad().slice(1, 1)) < 3 * tolerance());
    CHECK(error_of(at::cat(dweight), w.grad()) < 3 * tolerance());
  }

  at::Device device = test::need_gpus();
  at::ScalarType type = at::kFloat;
};

}  // namespace

TEST_CASE_METHOD(Fixture, "no kernel fails its check at start-up", "[verdicts]") {
  const gpu::Verdicts verdicts = gpu::check_kernels(device);
  for (std::size_t op = 0; op < gpu::op_count; ++op) {
    CAPTURE(gpu::op_names[op], verdicts[op].why);
    CHECK(verdicts[op].kind != gpu::Verdict::Kind::failed);
  }
}

TEST_CASE_METHOD(Fixture, "norm, activation and rotation match their twins at any width") {
  each_case(
      [&] {
        const auto rows = random_int(1, 40),
                   width = random_int(0, 1) == 0 ? random_int(2, 150) : 8 * random_int(1, 300);
        check_against_twin([](const Tensors& x) { return troupe::rms_norm(x[0], x[1], 1e-5); },
                           {random({rows, width}), random({width})});
        check_against_twin([](const Tensors& x) { return swiglu(x[0]); }, {random({rows, 2 * width}, 30)});
        const HeadShape shape{random_int(1, 6), 1, 2 * random_int(1, 40)};
        const auto angles =
            at::randn({rows, random_int(0, 1) == 0 ? shape.head_dim / 2 : random_int(1, shape.head_dim / 2)});
        check_against_twin(
            [&](const Tensors& x) {
              return rope(x[0], angles.cos().to(x[0].device()), angles.sin().to(x[0].device()), shape);
            },
            {random({rows, shape.qkv_width()})});
      },
      12);
}

TEST_CASE_METHOD(Fixture, "attention over a forest matches attention over each whole sequence") {
  each_case(
      [&] {
        const HeadShape shape = random_heads();
        const std::vector<Segment> forest = test::random_forest(9, {1, 8, 33, 70});
        const std::int64_t rows = forest.back().end_row();
        for (const std::int64_t window : {no_window, random_int(1, 75)}) {
          check_against_twin(
              [&](const Tensors& x) { return plan_forest_attention(forest, shape, x[0].options(), window)(x[0]); },
              {random({rows, shape.qkv_width()})});
        }
      },
      12);
}

TEST_CASE_METHOD(Fixture, "paged attention equals attention over the packed batch, however that is cut into steps") {
  const bool slides = GENERATE(false, true);
  each_case([&] {
    const std::int64_t window = slides ? random_int(1, 30) : no_window;
    const HeadShape shape = random_heads();
    const auto prompt = static_cast<std::int32_t>(random_int(1, 48)),
               own = static_cast<std::int32_t>(random_int(1, 24));
    const auto qkv = random({prompt + 2 * own, shape.qkv_width()});
    const auto expected = plain::forest_attention(qkv, test::prompt_with(prompt, {own, own}), shape, window);
    const auto options = at::dtype(type).device(device);
    const KvPages cache = make_kv_pages(2, 7, shape, options).back();
    for (const at::Tensor& unused : {cache.keys, cache.values}) unused.fill_(NAN);
    // The prompt and each completion advance by chunks of their own.
    const std::array<PagedRow, 3> ends{{{{}, {0, prompt}}, {{0, prompt}, {3, own}}, {{0, prompt}, {5, own}}}};
    for (std::array<std::int32_t, 3> done{}; done[1] < own || done[2] < own;) {
      PagedBatch batch{.page_table = {5, 0, 3, 1, 6, 4, 2}};
      std::vector<std::int64_t> rows;
      for (int part = 0; part < 3 && (part == 0 || done[0] == prompt); ++part) {
        for (auto count = random_int(0, 1) == 0 ? 1 : random_int(2, 20);
             count > 0 && done[part] < ends[part].own.length; --count) {
          rows.push_back((part == 0 ? 0 : prompt + (part - 1) * own) + done[part]);
          batch.rows.push_back({ends[part].prefix, {ends[part].own.first, ++done[part]}});
        }
      }
      const auto index = at::tensor(rows);
      CHECK(error_of(plan_paged_attention(batch, shape, options, window)(there(qkv.index_select(0, index)), cache),
                     expected.index_select(0, index)) < tolerance());
    }
  });
}

TEST_CASE_METHOD(Fixture, "FlashInfer matches the twin for rows of any lengths that share any pages") {
  if (!gpu::info(device).has_bfloat16()) SKIP("needs bfloat16");
  type = at::kBFloat16;
  for (int seed = 0; seed < 12; ++seed) {
    CAPTURE(seed);
    at::manual_seed(seed);
    const HeadShape shape{std::array{2, 14, 32}[seed % 3], 2, std::array{64, 128, 256, 64}[seed % 4]};
    PagedBatch batch;
    std::int32_t pages = 0;
    const auto add_run = [&](std::int32_t shared_from, std::int64_t shared, std::int64_t own_tokens) {
      const PageRun run{static_cast<std::int32_t>(batch.page_table.size()),
                        static_cast<std::int32_t>(shared * page_tokens + own_tokens)};
      for (std::int32_t i = 0; i * page_tokens < run.length; ++i)
        batch.page_table.push_back(i < shared ? shared_from + i : pages++);
      return run;
    };
    for (auto group = random_int(1, 4); group > 0; --group) {
      // A group's completions have a prefix, and an agent's calls have the same pages at the start of their own.
      const std::int32_t first = pages;
      const PageRun prompt = add_run(0, 0, random_int(1, 300));
      const bool is_prefix = random_int(0, 1) == 0;
      for (auto row = random_int(1, 12); row > 0; --row) {
        const std::int64_t shared = is_prefix ? 0 : random_int(0, prompt.length / page_tokens);
        batch.rows.push_back(
            {is_prefix ? prompt : PageRun(), add_run(first, shared, random_int(1, row == 1 ? 400 : 20))});
      }
    }
    const KvPages exact{random({pages, 2, shape.head_dim, page_tokens}),
                        random({pages, 2, page_tokens, shape.head_dim})};
    const KvPages cache = make_kv_pages(1, pages, shape, at::dtype(type).device(device)).front();
    cache.keys.copy_(there(exact.keys));
    cache.values.copy_(there(exact.values));
    const auto qkv = random({std::ssize(batch.rows), shape.qkv_width()});
    CHECK(error_of(gpu::plan_paged_attention(batch, shape, device, {.flashinfer = true})(there(qkv), cache),
                   plain::paged_attention(qkv, exact, batch, shape)) < tolerance());
  }
}

TEST_CASE_METHOD(Fixture, "the delta rule matches its twin, over a forest and from the cache") {
  each_case([&] {
    const DeltaShape shape{2, 2 * random_int(1, 2), random_int(2, 20), random_int(1, 40), random_int(1, 4)};
    const std::vector<Segment> forest = test::random_forest(5, {1, 3, 20, 70});
    const std::int64_t rows = forest.back().end_row();
    const Tensors x{random({rows, shape.qkv_width()}), random({shape.qkv_width(), shape.taps}),
                    random({rows, shape.value_heads}), random({rows, shape.value_heads})};
    const auto input_of = [](const Tensors& in) {
      const auto wide = c10::promoteTypes(in[0].scalar_type(), at::kFloat);
      return DeltaInput{in[0], in[1], in[2].to(wide).square().mul(-0.05), in[3].to(wide).sigmoid()};
    };
    const auto over_forest = [&](const Tensors& in) {
      return plan_delta_rule(forest, shape, in[0].options())(input_of(in));
    };
    const at::Tensor expected = over_forest(x);
    const DeltaStates states = make_delta_states(std::ssize(forest), shape, device);
    for (int i = 0; i < std::ssize(forest); ++i) {
      const PagedBatch batch{.runs = {{0, static_cast<std::int32_t>(forest[i].rows), forest[i].parent, i}}};
      const auto own = [&](const at::Tensor& all) { return all.narrow(0, forest[i].first_row, forest[i].rows); };
      const DeltaInput input = input_of({there(own(x[0])), there(x[1]), there(own(x[2])), there(own(x[3]))});
      CHECK(error_of(plan_cached_delta_rule(batch, shape, input.qkv.options())(input, states), own(expected)) <
            tolerance());
    }
    check_against_twin(over_forest, x);
  });
}

TEST_CASE_METHOD(Fixture, "the head matches the full logits in both outputs and their gradients, at any size") {
  const Method method = GENERATE(Method::tiles, Method::tall_tiles, Method::slices, Method::plain);
  CAPTURE(method);
  each_case([&] {
    const auto width = 8 * random_int(1, 12);
    check_head(random({random_int(1, 200), width}), random({random_int(2, 1500), width}, 0.5), {method});
  });
  // The sizes lie on and beside the edges of a tile and of a cluster.
  for (const auto& [rows, vocabulary] :
       {std::pair(1, 2), {63, 255}, {64, 256}, {65, 257}, {128, 513}, {129, 511}, {257, 193}}) {
    check_head(random({rows, 8}), random({vocabulary, 8}), {method});
  }
}

TEST_CASE_METHOD(Fixture, "a ragged last tile adds nothing when all logits are far below 0, or one is far above") {
  const Method method = GENERATE(Method::tiles, Method::tall_tiles, Method::slices, Method::plain);
  each_case(
      [&] {
        const auto hidden = random({5, 8}), weight = random({1031, 8});
        hidden.select(1, 0).fill_(1);
        weight.select(1, 0).fill_(-256);
        check_head(hidden, weight, {method});
        weight[random_int(0, 1030)][0] = 512;
        check_head(hidden, weight, {method});
      },
      2);
}

TEST_CASE_METHOD(Fixture, "shards of the vocabulary give the whole head: uneven, empty, and by different methods") {
  each_case(
      [&] {
        check_head(random({70, 16}), random({1031, 16}), {Method::tiles, Method::slices, Method::plain, Method::tiles});
        check_head(random({9, 16}), random({random_int(300, 900), 16}),
                   {Method::slices, Method::plain, Method::slices});
        for (const Method method : {Method::tiles, Method::slices, Method::plain}) {
          check_head(random({5, 8}), random({3, 8}), std::vector(4, method));
        }
      },
      2);
}

TEST_CASE_METHOD(Fixture, "a product of bfloat16 is summed in float32, whatever the strides") {
  if (!gpu::info(device).has_bfloat16()) SKIP("needs bfloat16");
  type = at::kBFloat16;
  at::manual_seed(0);
  for (int round = 0; round < 40; ++round) {
    const auto size = [] { return random_int(0, 2) == 0 ? 1 : random_int(2, 90); };
    const auto stored = [&](const at::Tensor& x) {
      const auto layout = random_int(0, 2);
      if (layout == 2) return there(at::stack({x, x}, 2)).select(2, 0);
      return layout == 0 ? there(at::cat({x, x}, 1)).narrow(1, 0, x.size(1)) : there(x.t().contiguous()).t();
    };
    const auto left = random({size(), size()}), right = random({left.size(1), size()});
    const auto out =
        at::full({left.size(0), right.size(1)}, round % 2 == 0 ? 2 : NAN, at::dtype(at::kFloat).device(device));
    matmul_into(out, stored(left), stored(right), /*accumulate=*/round % 2 == 0);
    CHECK(error_of(out, left.mm(right).add(round % 2 == 0 ? 2 : 0)) < 1e-5);
  }
}

TEST_CASE_METHOD(Fixture, "copies that go together give ATen's bits, at any alignment and in each pair of types") {
  Tensors sources, got, expected;
  for (const at::ScalarType from : {at::kFloat, at::kBFloat16, at::kHalf}) {
    for (const at::ScalarType to : {at::kFloat, at::kBFloat16}) {
      for (const std::int64_t size : {1, 8, 37, 20'001}) {
        const std::int64_t offset = random_int(0, 1) * 3;
        const auto values = at::randn({size + offset}).to(from);
        sources.push_back(values.to(device).narrow(0, offset, size));
        got.push_back(at::zeros({size + 8}, at::dtype(to).device(device)));
        expected.push_back(at::cat({values.narrow(0, offset, size).to(to), at::zeros({8}, to)}));
      }
    }
  }
  gpu::synchronize(device);
  gpu::copy_together([&] {
    for (std::size_t i = 0; i < got.size(); ++i) gpu::copy(got[i].narrow(0, 0, sources[i].size(0)), sources[i]);
  });
  for (std::size_t i = 0; i < got.size(); ++i) CHECK(got[i].cpu().equal(expected[i]));
}

TEST_CASE_METHOD(Fixture, "the GPU draws the tokens that the CPU does, among equal logits too") {
  for (int seed = 0; seed < 8; ++seed) {
    CAPTURE(seed);
    at::manual_seed(seed);
    auto logits = at::randn({2, std::array{1, 33, 1500, 5000}[seed % 4]}).mul(4).sub(50);
    if (seed >= 4) logits = logits.round();
    std::vector<DrawOrder> orders;
    for (const Distribution from : {Distribution{0.8},
                                    {0},
                                    {1.2, 7},
                                    {1, 0, 0.6},
                                    {1.4, 50, 0.9},
                                    {1, 100000},
                                    {1.5, 0, 1, 0.02},
                                    {1, 30, 0.9, 0.2},
                                    {1, 0, 1, 1},
                                    {1, 33},
                                    {30, 0, 0.9},
                                    {30, 1200, 0.99}}) {
      for (const double uniform : {0.0, at::rand({1}).item<double>()})
        orders.push_back({random_int(0, 1), from, uniform});
    }
    const std::vector<Draw> got = draw_tokens(logits.to(device), orders), expected = draw_tokens(logits, orders);
    for (std::size_t i = 0; i < orders.size(); ++i) {
      CAPTURE(i);
      CHECK(got[i].token == expected[i].token);
      CHECK(std::abs(got[i].logprob - expected[i].logprob) < 1e-4);
    }
  }
}

TEST_CASE_METHOD(Fixture,
                 "the last quantile takes a token that has weight, and logits that are not finite are an error") {
  const auto logits = at::full({1, 3000}, -200.0);
  logits[0][70] = logits[0][2100] = 0;
  for (const Distribution from : {Distribution{}, {1, 5}, {1, 0, 0.99}}) {
    CHECK(draw_tokens(logits.to(device), std::vector{DrawOrder{0, from, std::nextafter(1.0, 0.0)}})[0].token == 2100);
  }
  logits[0][5] = GENERATE(NAN, INFINITY);
  CHECK_THROWS(draw_tokens(logits.to(device), std::vector{DrawOrder{}}));
}

TEST_CASE_METHOD(Fixture, "copies of any size cross the bus whole, and convert on the way") {
  at::manual_seed(0);
  for (const std::int64_t count : {1, 1 << 18, (1 << 18) + 1, 5 * (1 << 18) + 77}) {
    const auto values = at::randn({count}), sent = at::empty({count}, device), back = at::empty({count}, at::kBFloat16);
    gpu::copy(sent, values);
    CHECK(sent.cpu().equal(values));
    gpu::copy(back, sent);
    CHECK(back.equal(values.to(at::kBFloat16)));
  }
}

TEST_CASE_METHOD(Fixture, "a checksum is the same on host and device, and changes with any bit, place or length") {
  at::manual_seed(0);
  const std::shared_ptr<std::byte> memory = gpu::allocate(device, 200000);
  for (const std::size_t size : {1, 7, 8, 9, 4096, 199999}) {
    const auto bytes = at::randint(1, 256, {static_cast<std::int64_t>(size)}, at::kByte);
    const std::span host(static_cast<std::byte*>(bytes.data_ptr()), size);
    gpu::copy(gpu::borrow({memory.get(), size}, at::kByte), bytes);
    const std::uint64_t sum = gpu::checksum(host);
    CHECK(gpu::checksum({memory.get(), size}) == sum);
    CHECK(gpu::checksum(host.first(size - 1)) != sum);
    const auto pieces_of = [&](const std::byte* all) {
      return std::vector<std::span<const std::byte>>{{all + size / 16 * 8, size / 2}, {all, size}, {all, 1}};
    };
    CHECK(gpu::checksums(pieces_of(memory.get())) == gpu::checksums(pieces_of(host.data())));
    host.back() ^= std::byte{1};
    CHECK(gpu::checksum(host) != sum);
    host.back() ^= std::byte{1};
    if (size < 16) continue;
    std::ranges::swap_ranges(host.first(8), host.subspan(8, 8));
    CHECK(gpu::checksum(host) != sum);
  }
}
