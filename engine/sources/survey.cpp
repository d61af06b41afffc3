#include <algorithm>
#include <map>

#include <troupe/engine/sources/survey.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

constexpr std::size_t sample_rows = 1024, max_shapes = 1024;
// Work is counted in bytes of prompts. A core does the budget in a few seconds, and the template costs about
// `work_per_row`.
constexpr std::size_t work_budget = std::size_t{16} << 20, work_per_row = 256;

/// Shortens each text to one of its own letters, since a tokenizer need not know any others.
void shorten(Json& value) {
  auto* text = value.get_ptr<std::string*>();
  if (text != nullptr && !text->empty()) text->resize(first_char(*text).size);
}

/// Bounds prompts' tokens without the tokenizer.
class Ceilings {
 public:
  Ceilings(const RowStore& rows, const Tokenize& tokenize) : rows_(rows) {
    for (std::size_t index = 0; std::cmp_less(index, rows.size()); ++index) {
      const std::uint32_t shape = rows.outline(index).shape;
      if (overheads_.contains(shape) || (overheads_.size() >= max_shapes && shape != 0)) continue;
      Row row = rows.at(index);
      tokenize(row);
      if (shape == 0) shorten(row.prompt);
      for (Json& message : row.prompt) {
        if (message.contains("content")) shorten(message["content"]);
      }
      try {
        overheads_[shape] = row.completion.empty() ? tokenize(row).length() : unbounded;
      } catch (const InputError&) {
        overheads_[shape] = unbounded;
      }
    }
  }

  std::int64_t of(std::size_t row) const {
    const auto [bytes, shape] = rows_.outline(row);
    const auto overhead = overheads_.find(shape);
    return overhead == overheads_.end() ? unbounded : overhead->second + bytes;
  }

 private:
  static constexpr std::int64_t unbounded = std::int64_t{1} << 60;

  const RowStore& rows_;
  /// This counts the tokens of a prompt of each shape with hardly any text.
  std::map<std::uint32_t, std::int64_t> overheads_;
};

bool is_quick_to_count(const Dataset& data, const RowStore& rows) {
  std::size_t work = 0;
  for (std::size_t row = 0; std::cmp_less(row, rows.size()) && work <= work_budget; ++row) {
    if (!data.is_counted(row)) work += work_per_row + rows.outline(row).bytes;
  }
  return work <= work_budget;
}

/// Returns one row at random from each of `count` equal parts.
std::vector<std::size_t> sample_of(std::size_t rows, std::size_t count) {
  std::vector<std::size_t> sample(count);
  for (std::size_t part = 0; part < count; ++part) {
    const std::size_t first = rows * part / count, end = rows * (part + 1) / count;
    sample[part] = first + random_bits({static_cast<std::int64_t>(part)}) % (end - first);
  }
  return sample;
}

Dataset::Estimate estimate_from(std::vector<std::int64_t> lengths, std::int64_t max_tokens) {
  const std::size_t too_long = std::erase_if(lengths, [&](std::int64_t length) { return length > max_tokens; });
  if (lengths.empty()) return {max_tokens, too_long > 0 ? 1.0 : 0.0};
  std::int64_t tokens = 0;
  for (const std::int64_t length : lengths) tokens += length;
  return {tokens / std::ssize(lengths), static_cast<double>(too_long) / static_cast<double>(too_long + lengths.size())};
}

}  // namespace

Dataset survey(RowStore rows, const Tokenize& tokenize, std::int64_t max_tokens) {
  const auto store = std::make_shared<const RowStore>(std::move(rows));
  const std::size_t count = store->size();
  Dataset data(store->size(), max_tokens, [store, tokenize](std::int64_t index) {
    Prompt prompt = tokenize(store->at(index));
    prompt.row = index;
    return prompt;
  });
  const Ceilings ceilings(*store, tokenize);
  const auto sample = sample_of(count, is_quick_to_count(data, *store) ? count : std::min(count, sample_rows));
  const std::vector<std::int64_t> lengths = data.measure(sample);
  data.estimate = estimate_from(lengths, max_tokens);

  // A template may repeat a message, and a normalizer may lengthen text.
  bool bounded = true;
  for (std::size_t i = 0; i < sample.size(); ++i) bounded = bounded && lengths[i] <= ceilings.of(sample[i]);
  for (std::size_t row = 0; row < count && bounded; ++row) {
    if (const std::int64_t ceiling = ceilings.of(row); ceiling <= max_tokens) data.record(row, ceiling);
  }
  // If none is known to fit, only counting tells whether any does.
  if (data.uncounted() == data.size() || is_quick_to_count(data, *store)) data.count_all();
  return data;
}

}  // namespace troupe
