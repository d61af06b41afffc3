#pragma once

#include <functional>
#include <string_view>

#include <troupe/engine/sources/dataset.hpp>
#include <troupe/engine/sources/row_store.hpp>

namespace troupe {

/// A prompt's tokens. Throws InputError, naming the row. Once it has had a prompt of each kind, text and messages,
/// threads call it at once.
using Tokenize = std::function<std::vector<std::int32_t>(const Row& row)>;

/// The rows as a data set, with as many of them counted as takes a few seconds.
///
/// Small data is tokenized whole. Of large data, a sample is, and a row of each shape, which finds what the chat
/// template refuses. A prompt is then taken to fit if its bytes do, with all that the template adds to its shape, since
/// a token has at least a byte. The rest are tokenized if they are few, and else left for their turn.
Dataset survey(RowStore rows, const Tokenize& tokenize, std::int64_t max_tokens);

}  // namespace troupe
