#pragma once

#include <functional>
#include <string_view>

#include <troupe/engine/sources/dataset.hpp>
#include <troupe/engine/sources/row_store.hpp>

namespace troupe {

/// Fills in a row's prompt, but for its place. Throws InputError, naming the row. Threads call it at once.
using Tokenize = std::function<Prompt(const Row& row)>;

/// Returns the rows as a data set, with as many of them counted as takes a few seconds.
///
/// Small data is tokenized whole. Of large data, a sample is, and a row of each shape, which finds what the chat
/// template refuses. A prompt is then taken to fit if its bytes do, with all that the template adds to its shape, since
/// a token has at least a byte. The rest are tokenized if they are few, and else left for their turn. Rows with a
/// completion have no such bound, since their turns may repeat each other.
Dataset survey(RowStore rows, const Tokenize& tokenize, std::int64_t max_tokens);

}  // namespace troupe
