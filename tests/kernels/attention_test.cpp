#include "support/forests.hpp"
#include "support/twins.hpp"
#include <troupe/kernels/attention/attention.hpp>
#include <troupe/kernels/cpu/cores.hpp>

using namespace troupe;
using namespace troupe::test;

namespace {

HeadShape random_heads() {
  const auto kv_heads = random_int(1, 3);
  return {kv_heads * random_int(1, 7), kv_heads, 2 * random_int(1, 40)};
}

at::Tensor attend(const at::Tensor& qkv, const std::vector<Segment>& forest, HeadShape shape,
                  std::int64_t window = no_window) {
  return plan_forest_attention(forest, shape, qkv.options(), window)(qkv);
}

}  // namespace

TEST_CASE("attention over a forest matches attention over each whole sequence") {
  each_case([] {
    const HeadShape shape = random_heads();
    const std::vector<Segment> forest = random_forest(14, {1, 8, 16, 36});
    check_against_twin([&](const Tensors& x) { return attend(x[0], forest, shape); },
                       {at::randn({forest.back().end_row(), shape.qkv_width()})});
  });
}

TEST_CASE("attention and its gradient have the same bits on any number of threads") {
  at::manual_seed(0);
  const HeadShape shape{6, 2, 64};
  std::vector<Segment> forest = prompt_with(300, {70, 1, 290, 64, 64, 33, 5});
  for (int i = 0; i < 2; ++i) add_segment(forest, 7, 2);
  const auto qkv = at::randn({831, shape.qkv_width()}), direction = at::randn({831, 384});
  check_against_twin([&](const Tensors& x) { return attend(x[0], forest, shape); }, {qkv});
  const auto on_threads = [&](int threads) {
    use_threads(threads);
    const auto input = qkv.clone().requires_grad_(), output = attend(input, forest, shape);
    output.backward(direction);
    return at::cat({output, input.grad()}, 1);
  };
  const auto alone = on_threads(1);
  CHECK(on_threads(3).equal(alone));
  CHECK(on_threads(2).equal(alone));
}

TEST_CASE("a window hides the same keys in a forest as in each whole sequence") {
  for (int seed = 0; seed < 40; ++seed) {
    at::manual_seed(seed);
    const HeadShape shape{4, 2, 8};
    // The sizes lie on both sides of the window, of a tile of queries, and of a chunk of keys.
    const std::int64_t window = std::array{1, 2, 9, 128, 130, 260}[seed % 6];
    const std::vector<Segment> forest = random_forest(5, {1, window / 2 + 1, window, window + 1, window + 140});
    const std::int64_t rows = forest.back().end_row();
    CAPTURE(seed, window);
    const auto qkv = at::randn({rows, shape.qkv_width()});
    check_against_twin([&](const Tensors& x) { return attend(x[0], forest, shape, window); }, {qkv});

    const auto narrow = qkv.to(at::kBFloat16).requires_grad_(), wide = narrow.detach().to(at::kFloat).requires_grad_();
    const auto got = attend(narrow, forest, shape, window), expected = attend(wide, forest, shape, window);
    CHECK(relative_error(got.to(at::kFloat), expected) < 0.02);
    got.sum().backward();
    expected.sum().backward();
    CHECK(relative_error(narrow.grad().to(at::kFloat), wide.grad()) < 0.03);
  }
}

TEST_CASE("paged attention equals attention over the packed batch, whatever the unused slots hold") {
  each_case([] {
    const HeadShape shape = random_heads();
    const auto prompt = static_cast<std::int32_t>(random_int(1, 48)),
               own = static_cast<std::int32_t>(random_int(1, 48));
    PagedBatch batch{.page_table = {5, 0, 3, 1, 4, 2}};
    for (std::int32_t i = 1; i <= prompt; ++i) batch.rows.push_back({{}, {0, i}});
    for (std::int32_t i = 1; i <= own; ++i) batch.rows.push_back({{0, prompt}, {3, i}});
    const auto qkv = at::randn({prompt + own, shape.qkv_width()});
    for (const std::int64_t window : {no_window, random_int(1, 50)}) {
      const auto expected = plain::forest_attention(qkv.to(at::kDouble), prompt_with(prompt, {own}), shape, window);
      for (const at::ScalarType type : {at::kFloat, at::kDouble}) {
        const KvPages cache{at::full({6, shape.kv_heads, shape.head_dim, page_tokens}, NAN),
                            at::full({6, shape.kv_heads, page_tokens, shape.head_dim}, NAN)};
        CHECK(relative_error(plan_paged_attention(batch, shape, at::dtype(type), window)(qkv, cache), expected) < 1e-5);
      }
    }
  });
}

TEST_CASE("a row's paged attention has the same bits alone as beside rows that share its pages") {
  each_case([] {
    const HeadShape shape = random_heads();
    const KvPages cache{at::randn({40, shape.kv_heads, shape.head_dim, page_tokens}),
                        at::randn({40, shape.kv_heads, page_tokens, shape.head_dim})};
    // Each row has three pages of its own, after a prefix that it may share, whole or in part.
    PagedBatch batch{.page_table = {0, 1, 2, 3, 4, 5, 0, 1, 6}};
    const std::array<PageRun, 3> prefixes{{{0, static_cast<std::int32_t>(random_int(40, 96))}, {6, 37}, {}}};
    for (std::int32_t page = 7; page < 40; page += 3) {
      const auto first = static_cast<std::int32_t>(batch.page_table.size());
      batch.page_table.insert(batch.page_table.end(), {page, page + 1, page + 2});
      batch.rows.push_back({prefixes.at(random_int(0, 8) / 4), {first, static_cast<std::int32_t>(random_int(1, 48))}});
    }
    const auto qkv = at::randn({std::ssize(batch.rows), shape.qkv_width()});
    for (const std::int64_t window : {no_window, random_int(1, 100)}) {
      const auto together = plan_paged_attention(batch, shape, at::kFloat, window)(qkv, cache);
      CHECK(relative_error(together, plain::paged_attention(qkv, cache, batch, shape, window)) < 1e-5);
      for (std::int64_t row = 0; row < qkv.size(0); ++row) {
        const PagedBatch alone{batch.page_table, {batch.rows[row]}};
        CHECK(plan_paged_attention(alone, shape, at::kFloat, window)(qkv.narrow(0, row, 1), cache)[0].equal(
            together[row]));
      }
    }
  });
}
